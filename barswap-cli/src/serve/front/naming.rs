//! Reads a request's body, and finds which model it names.

use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderMap};
use serde::Deserialize;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::access::Refusal;

const MAX_BODY_BYTES: usize = 128 << 20;
/// A client that sends no more of its body for this long is refused, as llama-server would refuse
/// it.
const READ_TIMEOUT: Duration = Duration::from_secs(600);

/// The bytes of RAM that all bodies may take together.
static ROOM: Semaphore = Semaphore::const_new(4 * MAX_BODY_BYTES);

/// Returns the body and the room that it takes. It is read whole, since its `model` may come last.
pub async fn read(body: &mut Incoming) -> Result<(Bytes, SemaphorePermit<'static>), Refusal> {
    let take = |bytes: usize| {
        let bytes = u32::try_from(bytes).map_err(|_| Refusal::BodyTooLarge)?;
        ROOM.try_acquire_many(bytes).map_err(|_| Refusal::Crowded)
    };
    let mut room = take(0)?;
    let mut whole = Vec::new();
    loop {
        let frame = match timeout(READ_TIMEOUT, body.frame()).await {
            Ok(Some(Ok(frame))) => frame,
            Ok(None) => return Ok((whole.into(), room)),
            _ => return Err(Refusal::BodyCutOff),
        };
        let data = frame.into_data().unwrap_or_default();
        if whole.len() + data.len() > MAX_BODY_BYTES {
            return Err(Refusal::BodyTooLarge);
        }
        room.merge(take(data.len())?);
        whole.extend_from_slice(&data);
    }
}

/// Returns the `model` of a JSON object, or of a form such as a transcription's.
pub fn model_in(headers: &HeaderMap, body: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Named {
        model: String,
    }

    let kind = headers.get(header::CONTENT_TYPE);
    let name = if kind.is_some_and(|kind| kind.as_bytes().starts_with(b"multipart/")) {
        let field = split_at(body, b"; name=\"model\"")?.1;
        let value = split_at(field, b"\r\n\r\n")?.1;
        String::from_utf8_lossy(split_at(value, b"\r\n")?.0).into_owned()
    } else {
        // llama-server reads JSON whatever the type says, and `curl -d` gives the wrong one.
        serde_json::from_slice::<Named>(body).ok()?.model
    };
    (!name.is_empty()).then_some(name)
}

/// Returns what comes before and after the first `mark`.
fn split_at<'a>(bytes: &'a [u8], mark: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let start = bytes.windows(mark.len()).position(|found| found == mark)?;
    Some((&bytes[..start], &bytes[start + mark.len()..]))
}
