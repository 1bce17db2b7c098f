//! Which proxy serves an address. The variables mean what they mean to curl, but that `HTTP_PROXY`
//! counts in capitals too.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::Proxy;

/// A proxy variable holds no address of a proxy. Its value may hold a password, and is not shown.
#[derive(Debug, thiserror::Error)]
#[error("{0} is no proxy's address; write http://HOST:PORT or socks5h://HOST:PORT")]
pub struct InvalidProxy(String);

/// The proxy that the environment names for `host` under the `scheme` `http` or `https`.
pub fn proxy_for(scheme: &str, host: &str) -> Result<Option<Proxy>, InvalidProxy> {
    if variable("no_proxy").is_some_and(|(_, list)| is_listed(host, &list)) {
        return Ok(None);
    }
    let named = variable(&format!("{scheme}_proxy")).or_else(|| variable("all_proxy"));
    named.map(|(name, url)| Proxy::new(url.trim()).map_err(|_| InvalidProxy(name))).transpose()
}

/// The name and value of a variable that is not empty. Lowercase beats capitals.
fn variable(lowercase: &str) -> Option<(String, String)> {
    [lowercase.to_owned(), lowercase.to_uppercase()].into_iter().find_map(|name| {
        let value = std::env::var(&name).ok().filter(|value| !value.trim().is_empty())?;
        Some((name, value))
    })
}

/// Whether `list` has `*`, the host's address, a range with that address, or a domain of the host.
fn is_listed(host: &str, list: &str) -> bool {
    let bare = |name: &str| name.trim_matches(['[', ']', '.']).to_ascii_lowercase();
    let host = bare(host);
    let covers = |entry: &str| match host.parse::<IpAddr>() {
        Ok(address) => {
            bare(entry).parse() == Ok(address)
                || entry.parse::<IpNet>().is_ok_and(|range| range.contains(&address))
        }
        Err(_) => {
            let before = host.strip_suffix(&bare(entry.trim_start_matches('*')));
            before.is_some_and(|before| before.is_empty() || before.ends_with('.'))
        }
    };
    list.split([',', ' ', '\t']).any(|entry| entry == "*" || covers(entry))
}

#[cfg(test)]
mod tests {
    use super::is_listed;

    #[test]
    fn a_domain_covers_its_hosts_and_no_lookalike() {
        for list in ["corp.example", ".corp.example", "a, *.CORP.example.", "a corp.example", "*"] {
            assert!(is_listed("cache.corp.example", list), "{list}");
            assert!(is_listed("corp.example.", list), "{list}");
        }
        for list in ["orp.example", "corp", ",", ".", "10.0.0.0/8"] {
            assert!(!is_listed("cache.corp.example", list), "{list}");
        }
    }

    #[test]
    fn a_range_covers_its_addresses() {
        assert!(is_listed("10.1.2.3", "localhost,10.0.0.0/8") && is_listed("10.1.2.3", "10.1.2.3"));
        assert!(is_listed("[fd00::1]", "fd00::/8") && is_listed("[::1]", "::1"));
        assert!(!is_listed("11.1.2.3", "10.0.0.0/8,2.3,1.1.2.3"));
    }
}
