//! Keeps the page of causes in step with the catalogue.

use std::{env, fs};

use super::ALL;

const MARK: &str = "<!-- The rest is generated from crates/core/causes. -->\n";

#[test]
fn the_page_lists_every_cause() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/causes.md");
    let page = fs::read_to_string(path).unwrap();
    let mut wanted = page.split(MARK).next().unwrap().to_owned() + MARK;
    for area in ALL.chunk_by(|a, b| a.area == b.area) {
        wanted += &format!(
            "\n## {}\n\n| Id | Meaning | Check | Fix |\n|---|---|---|---|\n",
            area[0].area
        );
        for cause in area {
            let [meaning, check, fix] = [cause.meaning, cause.check, cause.fix]
                .map(|text| text.replace('|', r"\|").replace('<', "&lt;"));
            wanted += &format!("| `{}` | {meaning} | {check} | {fix} |\n", cause.id);
        }
    }
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, &wanted).unwrap();
    } else {
        assert!(page == wanted, "run again with UPDATE_DOCS=1");
    }
}
