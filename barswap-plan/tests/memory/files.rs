//! Sound files, split files, and everything else that may be handed over as a model.

use std::fs;
use std::path::{Path, PathBuf};

use barswap_plan::model::{MAX_CONTEXT, Model, known_architectures};
use barswap_plan::settings::{CacheType, Settings};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::writer::{F32, Gguf, Q4_K, Type, write_sparse};
use crate::{load, shapes};

fn read_bytes(start: &[u8], length: u64) -> Result<Model, String> {
    let folder = tempfile::tempdir().expect("there is room for a scratch folder");
    let path = folder.path().join("model.gguf");
    write_sparse(&path, start, length);
    Model::read(&path).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_refused(result: Result<Model, impl ToString>, words: &str) {
    let message = result
        .map(|model| model.name.as_str().to_owned())
        .expect_err(words)
        .to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

fn write_parts(folder: &Path, parts: &[Gguf]) -> Vec<PathBuf> {
    let write = |(number, part): (u32, &Gguf)| {
        let path = folder.join(format!("big-{number:05}-of-{:05}.gguf", parts.len()));
        part.write(&path);
        path
    };
    (1..).zip(parts).map(write).collect()
}

/// Returns the bytes that this thread has read so far, and the system calls that it took.
fn reads_so_far() -> [usize; 2] {
    let counters = fs::read_to_string("/proc/thread-self/io").expect("the kernel counts I/O");
    ["rchar: ", "syscr: "].map(|name| {
        counters
            .lines()
            .find_map(|line| line.strip_prefix(name)?.parse().ok())
            .expect(name)
    })
}

#[test]
fn a_70b_header_with_its_vocabulary_is_read_once_in_large_pieces() {
    let mut file = shapes::llama(80, 64);
    file.text("general.name", "Seventy\x1b");
    file.texts(
        "tokenizer.ggml.tokens",
        (0..262_144).map(|token| format!("t{token}")),
    );
    file.texts(
        "tokenizer.ggml.merges",
        (0..500_000).map(|merge| format!("{merge} {merge}")),
    );
    file.numbers("tokenizer.ggml.token_type", &vec![1; 262_144]);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    file.write(&path);

    let before = reads_so_far();
    let model = Model::read(&path).unwrap();
    let after = reads_so_far();
    let [bytes, calls] = [after[0] - before[0], after[1] - before[1]];
    let (header, length) = file.encode();
    assert!(
        bytes <= header.len() + (128 << 10),
        "{bytes} bytes for a header of {}",
        header.len()
    );
    assert!(
        calls <= header.len() / (16 << 10),
        "{calls} reads for a header of {}",
        header.len()
    );

    assert_eq!(
        (model.name.as_str(), model.architecture.as_str()),
        ("Seventy?", "llama")
    );
    assert_eq!(
        (model.blocks(), model.hidden(), model.trained_context),
        (80, 8192, 262_144)
    );
    assert_eq!(
        model.weights(),
        length - (header.len() as u64).next_multiple_of(32)
    );
    assert!(model.is_exact() && !model.is_moe());
}

#[test]
fn any_part_of_a_split_model_leads_to_the_whole() {
    let (file, folder) = (shapes::llama(32, 32), tempfile::tempdir().unwrap());
    let paths = write_parts(folder.path(), &file.split(3));
    let figures = |model: &Model| model.footprint(&Settings::new(4096)).unwrap().layers(7..33);
    for path in &paths {
        let model = Model::read(path).unwrap();
        assert_eq!(model.path(), Some(&*paths[0]));
        assert_eq!(figures(&model), figures(&load(&file).unwrap()));
    }
}

#[test]
fn missing_renamed_and_mixed_parts_are_named() {
    let (file, folder) = (shapes::llama(32, 32), tempfile::tempdir().unwrap());
    let paths = write_parts(folder.path(), &file.split(3));
    let renamed = folder.path().join("big.gguf");
    fs::rename(&paths[1], &renamed).unwrap();
    assert_refused(
        Model::read(&paths[2]),
        &format!("2 of 3 is missing: {}", paths[1].display()),
    );
    assert_refused(
        Model::read(&renamed),
        "does not end in -00002-of-00003.gguf",
    );
    file.split(4)[1].write(&paths[1]);
    assert_refused(Model::read(&paths[0]), "says that it is part 2 of 4");
    shapes::llama(16, 32).split(3)[1].write(&paths[1]);
    assert_refused(Model::read(&paths[0]), "the first part expects 291");
}

#[test]
fn a_truncated_file_is_refused_wherever_it_ends() {
    let (header, length) = shapes::llama(1, 8).encode();
    for end in 4..header.len() {
        assert_refused(
            read_bytes(&header[..end], end as u64),
            "ends inside its header",
        );
    }
    assert_refused(
        read_bytes(&header, length - 1024),
        "lacks the last 1 KiB; finish the download",
    );
}

#[test]
fn other_formats_are_named() {
    let cases: [(&[u8], &str); 10] = [
        (b"", "an empty file"),
        (
            b"\x80\x02\0\0\0\0\0\0{\"__metadata__\"",
            "a safetensors file",
        ),
        (b"PK\x03\x04\0\0", "a PyTorch checkpoint"),
        (b"tjgg\x03\0\0\0", "the old GGML format"),
        (
            b"version https://git-lfs.github.com/spec/v1\n",
            "git lfs pull",
        ),
        (b"\n<!DOCTYPE html>", "an HTML page"),
        (b"hello", "some other format"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1,"),
        (b"GGUF\x04\0\0\0", "version 4,"),
    ];
    for (bytes, words) in cases {
        assert_refused(read_bytes(bytes, bytes.len() as u64), words);
    }
    let folder = tempfile::tempdir().unwrap();
    assert_refused(Model::read(folder.path()), "a folder");
    assert_refused(
        Model::read(&folder.path().join("absent.gguf")),
        "cannot read",
    );
    assert_refused(Model::read(Path::new("/dev/null")), "a pipe or a device");
}

#[test]
fn absurd_counts_are_refused_even_in_a_file_large_enough_for_them() {
    let (header, _) = shapes::llama(1, 8).encode();
    for (offset, words) in [
        (8, "number of tensors"),
        (16, "metadata keys"),
        (24, "length of a key"),
    ] {
        let mut header = header.clone();
        header[offset..offset + 8].copy_from_slice(&(1u64 << 32).to_le_bytes());
        assert_refused(read_bytes(&header, 1 << 38), words);
    }
}

#[test]
fn each_flaw_in_a_header_has_its_message() {
    type Change = fn(&mut Gguf);
    let cases: [(Change, &str); 21] = [
        (
            |file| file.tensor("v.blk.0.attn_q.weight", &[1], F32),
            "Ollama",
        ),
        (
            |file| file.text("general.type", "adapter"),
            "a LoRA adapter",
        ),
        (
            |file| file.text("general.architecture", "clip"),
            "a multimodal projector",
        ),
        (
            |file| file.remove("general.architecture"),
            "lacks general.architecture",
        ),
        (
            |file| file.remove("llama.block_count"),
            "lacks llama.block_count",
        ),
        (
            |file| file.remove("token_embd.weight"),
            "lacks the tensor token_embd.weight",
        ),
        (
            |file| file.tensors.truncate(3),
            "lacks the tensors of its blocks",
        ),
        (
            |file| file.number("llama.block_count", 4_000_000_000),
            "not from 1 to 512",
        ),
        (
            |file| file.number("llama.block_count", 1),
            "past the last block",
        ),
        (
            |file| file.number("llama.attention.head_count", 0),
            "attention heads is 0",
        ),
        (
            |file| file.numbers("llama.attention.head_count_kv", &[8]),
            "no entry for block 1",
        ),
        (
            |file| file.number("general.alignment", 0),
            "the alignment is 0",
        ),
        (
            |file| file.number("general.alignment", 1 << 30),
            "out of place",
        ),
        (|file| file.raw("x", 13, &[]), "unknown type 13"),
        (
            |file| file.raw("x", 8, &[0xff; 8]),
            "the size of the header",
        ),
        (|file| file.raw("x", 9, &[0x7f; 12]), "the length of a list"),
        (
            |file| file.metadata.push(file.metadata[0].clone()),
            "\"general.architecture\" appears twice",
        ),
        (
            |file| file.tensor("output.weight", &[1], F32),
            "output.weight appears twice",
        ),
        (|file| file.tensor("x", &[1], Type(99, 1, 1)), "has type 99"),
        (|file| file.tensor("x", &[100], Q4_K), "not whole blocks"),
        (
            |file| file.tensor("x", &[1; 5], F32),
            "the rank of a tensor",
        ),
    ];
    for (change, words) in cases {
        let mut file = shapes::llama(2, 8);
        change(&mut file);
        assert_refused(load(&file), words);
    }
}

#[test]
fn files_that_only_ollama_can_load_are_refused() {
    for (architecture, tensor) in [
        ("gptoss", "x"),
        ("olmo3", "x"),
        ("qwen3next", "blk.0.ssm_dt"),
        ("qwen35", "mtp.fc.weight"),
        ("qwen35moe", "mtp.fc.weight"),
        ("nemotron_h_moe", "blk.0.ffn_latent_in.weight"),
        ("lfm2", "x"),
        ("gemma3n", "per_layer_token_embd.weight"),
    ] {
        let mut file = shapes::llama(2, 8);
        file.text("general.architecture", architecture);
        file.tensor(tensor, &[1, 7], F32);
        assert_refused(load(&file), "Ollama's own layout");
    }
}

#[test]
fn the_newest_tensor_types_have_their_sizes() {
    let weights = |kind| {
        let mut file = shapes::llama(2, 8);
        file.tensor("blk.0.extra.weight", &[1024, 64], kind);
        load(&file).unwrap().weights() - load(&shapes::llama(2, 8)).unwrap().weights()
    };
    assert_eq!(
        [Type(42, 64, 18), Type(43, 1, 1)].map(weights),
        [18 << 10, 64 << 10]
    );
}

/// Asks everything of a model, with the settings that make the largest numbers.
fn exercise(model: &Model) {
    let units = model.blocks() + 1;
    model.tensor_split_obstacle(3);
    for flash_attention in [false, true] {
        let mut settings = Settings::new(MAX_CONTEXT);
        (
            settings.ubatch,
            settings.sequences,
            settings.flash_attention,
        ) = (2048, 3, flash_attention);
        (settings.key_type, settings.value_type) = (CacheType::F32, CacheType::F32);
        let footprint = model
            .footprint(&settings)
            .expect("any model takes an f32 cache");
        for memory in [
            footprint.die(1..units, 1),
            footprint.host(units),
            footprint.tensor_share(3),
        ] {
            memory.total();
        }
        footprint.work(0..units);
        footprint.pipeline_copies();
        footprint.offload_copies(units);
    }
}

fn any_file() -> impl Strategy<Value = Gguf> {
    let architectures: Vec<_> = known_architectures().collect();
    (select(architectures), 0..100u64).prop_map(|(name, seed)| shapes::random(name, seed))
}

proptest! {
    #[test]
    fn damaged_bytes_never_panic(
        file in any_file(),
        damage in prop::collection::vec((any::<Index>(), any::<bool>(), any::<u8>()), 1..4),
    ) {
        let (mut header, length) = file.encode();
        for (place, in_metadata, byte) in damage {
            let reach = if in_metadata { 1500.min(header.len()) } else { header.len() };
            header[place.index(reach)] = byte;
        }
        if let Ok(model) = read_bytes(&header, length) {
            exercise(&model);
        }
    }

    #[test]
    fn wrong_numbers_and_missing_tensors_never_panic(
        mut file in any_file(),
        numbers in prop::collection::vec((any::<Index>(), 0..16u32, 0..2u64), 0..4),
        missing in prop::collection::vec(any::<Index>(), 0..40),
    ) {
        for (key, power, less) in numbers {
            let key = key.get(&file.metadata).0.clone();
            file.number(&key, (1 << power) - less);
        }
        for tensor in missing {
            file.tensors.remove(tensor.index(file.tensors.len()));
        }
        if let Ok(model) = load(&file) {
            exercise(&model);
            model.footprint(&Settings::new(256)).unwrap().layers(0..1);
        }
    }
}

#[test]
fn the_largest_shape_that_is_accepted_does_not_overflow() {
    let mut file = shapes::llama(512, 8);
    file.number("llama.embedding_length", 1 << 20);
    for (key, most) in [
        ("head_count", 10),
        ("head_count_kv", 10),
        ("key_length", 13),
        ("value_length", 13),
    ] {
        file.number(&format!("llama.attention.{key}"), 1 << most);
    }
    exercise(&load(&file).unwrap());
}
