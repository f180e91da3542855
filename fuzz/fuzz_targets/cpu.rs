#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    barswap_fuzz::check_within("Address sizes: 36 bits physical, 48 bits virtual", input);
});
