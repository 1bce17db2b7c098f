//! Lengths of time, as Build.toml and the command line spell them.

use std::time::Duration;

/// Reads a time above zero: seconds, or numbers with units such as `ms`, `s`, `m`, `h` and `d`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let duration = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        // To humantime, a capital `M` would be a month.
        Err(_) => humantime::parse_duration(&text.trim().to_lowercase()).ok(),
    };
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| format!("`{text}` is not a time such as 90s, 10m, 2h or 30d"))
}

#[cfg(test)]
mod tests {
    use super::parse_duration;

    #[test]
    fn times_are_read_as_people_type_them() {
        let cases = [
            ("90", 90.0),
            ("0.5", 0.5),
            ("250ms", 0.25),
            ("0.5s", 0.5),
            (" 10 M ", 600.0),
            ("2min", 120.0),
            ("1.5h", 5400.0),
            ("1h 30m", 5400.0),
            ("30d", 2_592_000.0),
        ];
        for (text, seconds) in cases {
            assert_eq!(parse_duration(text).unwrap().as_secs_f64(), seconds, "{text}");
        }
        for text in ["", "0", "0s", "-1", "-1s", "soon", "inf", "nan", "1e400"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
