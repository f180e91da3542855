#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(text) = barswap_doctor::parse::read(input) {
        barswap_fuzz::check(text);
    }
});
