//! `analyze` in a real terminal and a real browser, on a recording whose keys are hostile.

use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::Result;
use borehole_tests::{
    agent,
    clients::{browser::Browser, terminal::Terminal},
    recording::Recording,
};

use crate::{
    errors::{assert_one_line, outcome},
    findings::Rigged,
};

/// Would set the window's title and clear the screen.
const ESCAPES: [&str; 2] = ["%1B%5D2%3Bowned%07%1B%5B2J", r"\u{1b}]2;owned\u{7}\u{1b}[2J"];
const MARKUP: [&str; 2] =
    ["%3Cimg%20src=x%20onerror=alert(1)%3E%3C%2Ftable%3E", "<img src=x onerror=alert(1)></table>"];

fn hostile_recording() -> Result<Recording> {
    let Rigged { minio, drive, .. } = &Rigged::start("d3")?;
    drive.set_delay(5);
    Recording::of(minio.pid(), "", || {
        [ESCAPES[0], MARKUP[0], "plain"].iter().try_for_each(|key| minio.put(key, 600_000))
    })
}

#[test]
fn the_interface_works_in_a_terminal_without_root() -> Result<()> {
    let recording = hostile_recording()?;
    let program = recording.dir.path().join("borehole");
    fs::copy(agent::binary()?, &program)?;
    fs::set_permissions(&recording.dir, PermissionsExt::from_mode(0o755))?;
    std::os::unix::fs::chown(&recording.path, Some(65534), None)?;
    let command = format!(
        "setpriv --reuid 65534 --regid 65534 --clear-groups {} analyze {recording}",
        program.display()
    );
    let has_colour = |terminal: &Terminal| {
        let screen = terminal.tmux(&["capture-pane", "-p", "-e"])?;
        let mut codes = screen
            .split("\x1b[")
            .skip(1)
            .flat_map(|rest| rest.split('m').next().unwrap().split(';'));
        anyhow::Ok(codes.any(|code| matches!(code.parse(), Ok(30..=38 | 40..=48 | 90..=107))))
    };

    let terminal = Terminal::start(&command)?;
    let screen = terminal.shows("[1 Findings]")?;
    assert!(
        screen.contains(">slow-drive") && screen.contains("on its peers") && has_colour(&terminal)?,
        "{screen}"
    );
    assert!(screen.lines().nth(23).unwrap().starts_with("q quit"), "{screen}");
    let screen = terminal.press("Enter", "* critical path")?;
    assert!(
        screen.contains(">* s3.PutObject") && screen.contains("span: s3.PutObject"),
        "{screen}"
    );
    terminal.press("c", "c all")?;
    // The calls that come before the sync can fill a small window.
    terminal.tmux(&["resize-window", "-x", "81", "-y", "100"])?;
    let screen = terminal.shows(&"─".repeat(81))?;
    assert!(
        screen.lines().any(|line| line.starts_with(" *") && line.contains("os.fdatasync")),
        "{screen}"
    );
    terminal.tmux(&["resize-window", "-x", "80", "-y", "24"])?;
    terminal.press("Enter End", "process.pid: ")?;
    let screen = terminal.press("2", "[2 Operations]")?;
    assert!(
        screen.contains("p99") && screen.contains("latency") && screen.contains('█'),
        "{screen}"
    );
    terminal.press("Tab", ">photos")?;
    terminal.press("Right", ">127.0.0.1")?;
    terminal.press("Right Right", "waited for")?;
    terminal.press("Enter", "3 match drive:=")?;
    terminal.press("Escape", "[3 Breakdown]")?;
    terminal.press("4", "from  count")?;
    terminal.press("5 / min:soon Enter", "such as 500ms")?;
    terminal.press("Escape", "q quit")?;
    terminal.press("/ OWNED Enter", "1 match OWNED")?;
    terminal.shows(&format!("photos/{}", ESCAPES[1]))?;
    terminal.press("Enter Enter", &format!("aws.s3.key: {}", ESCAPES[1]))?;
    assert!(!terminal.tmux(&["display", "-p", "#{pane_title}"])?.contains("owned"));

    terminal.tmux(&["resize-window", "-x", "20", "-y", "5"])?;
    terminal.shows("Too small")?;
    terminal.tmux(&["resize-window", "-x", "150", "-y", "50"])?;
    assert!(terminal.shows(&"─".repeat(150))?.lines().nth(49).unwrap().starts_with("q quit"));
    assert!(!terminal.press("q", "exit 0")?.contains("Findings"));

    let plain = Terminal::start(&format!("NO_COLOR=1 {command}"))?;
    plain.shows("[1 Findings]")?;
    plain.press("Enter", ">* s3.PutObject")?;
    assert!(!has_colour(&plain)?);
    plain.press("C-c", "exit 0").map(drop)
}

#[test]
fn the_page_stands_alone_in_a_browser_and_hostile_keys_stay_text_everywhere() -> Result<()> {
    let recording = hostile_recording()?;
    let page = recording.dir.path().join("page.html");
    for form in ["--report", "--json"] {
        let (code, text, _) =
            outcome(&[], &format!("analyze {recording} {form} --html {}", page.display()))?;
        assert!(code == 0 && text.contains("owned") && !text.contains(['\x1b', '\x07']), "{text}");
    }
    assert_one_line(&[], &format!("analyze --html {recording} {recording}"), 2, &["not a page"])?;

    let browser = Browser::open(&page)?;
    let text = browser.ask("document.body.innerText")?;
    for expected in ["slow-drive", "on its peers", ESCAPES[1], MARKUP[1]] {
        assert!(text.as_str().unwrap().contains(expected), "{expected} is not in {text}");
    }
    assert_eq!(
        browser.ask("document.querySelectorAll('img, script, link, [src], [href]').length")?,
        0
    );
    let widest = |selector| {
        browser.ask(&format!("Math.max(...[...document.querySelectorAll('{selector}')].map(it => it.getBoundingClientRect().width))"))
    };
    for drawn in [".heat-map rect", ".plot .track > span", "article .critical .track > span"] {
        assert!(widest(drawn)?.as_f64() > Some(5.0), "{drawn}");
    }
    let attributes = "document.querySelector('article .span').innerText.includes('client.address')";
    assert_eq!(browser.ask(attributes)?, false);
    browser.ask("document.querySelector('article .span summary').click()")?;
    assert_eq!(browser.ask(attributes)?, true);
    Ok(())
}
