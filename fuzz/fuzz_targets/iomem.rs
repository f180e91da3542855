#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let sample = include_str!("../../barswap-doctor/tests/parse/fixtures/iomem.txt");
    barswap_fuzz::check_within(sample, input);
});
