//! Reads a settings file as text, however it was saved.

use std::{fs::File, io::Read, path::Path};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::ConfigError;

const MAX_SIZE: u64 = 1 << 20;

pub fn read_text(path: &Path) -> Result<String, ConfigError> {
    let error = |cause: &dyn std::fmt::Display| {
        ConfigError(format!("cannot read {}: {cause}", path.display()))
    };
    let unreadable =
        |cause: std::io::Error| error(&format!("{cause}; check the path and its permissions"));
    // Opening a pipe would wait for ever.
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(error(&"it is not a file; give the settings file itself"));
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_SIZE + 1).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    if bytes.len() as u64 > MAX_SIZE {
        return Err(error(&"it is larger than 1 MiB; is it the right file?"));
    }
    let mut text = String::new();
    let decoded = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .build(&*bytes)
        .read_to_string(&mut text);
    if decoded.is_err() || text.contains('\0') {
        return Err(error(&"it is not UTF-8 text; save it as UTF-8"));
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// The number of the line that holds this byte.
pub fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
}
