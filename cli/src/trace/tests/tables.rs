use super::*;
use crate::trace::{Format, limits};

const PLAIN_OUTLINE: &str = "+4096@0 +1048576@1 -4096@1 wait@1 +512@0";

#[test]
fn a_plain_trace() {
    let trace = parse(PLAIN);
    assert_eq!(outline(&trace), PLAIN_OUTLINE);
    assert_eq!(
        (trace.format, trace.ops(), trace.peak().level.live),
        (Format::Plain, 4, 1_052_672)
    );
    assert!(!trace.has_layout());
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let each_line = |edit: fn(&str) -> String| {
        PLAIN
            .lines()
            .map(|line| edit(line) + "\n")
            .collect::<String>()
    };
    let texts = [
        format!("\u{feff}{PLAIN}"),
        format!("Run of Tuesday, second try\n\n{PLAIN}"),
        format!("sep=;\r\n{}", PLAIN.replace(',', ";")),
        format!("{PLAIN},,,\n\n# the end\n"),
        PLAIN.replace('\n', "\r\n"),
        PLAIN.replace('\n', "\r"),
        PLAIN.replace('\n', "\n\n"),
        PLAIN.replace(',', "\t"),
        PLAIN.replace(',', " , "),
        PLAIN.replace("1048576", "\"1,048,576\""),
        PLAIN.replace("1048576", " \t\"1,048,576\" "),
        PLAIN.replace("stream", "Stream ID"),
        PLAIN.replace("s,,,7\n", "s,,,7\n#a,9,8,0\n  \n"),
        each_line(|line| format!(" \"{}\"", line.replace(',', "\"; \""))),
        PLAIN.replace("s,,,7\n", "s,,,7\nop,id,bytes,stream\n"),
        PLAIN.to_uppercase(),
        PLAIN.trim_end().into(),
        PLAIN.split_once('\n').unwrap().1.into(),
        each_line(|line| format!("\"{}\"", line.replace(',', "\",\""))),
        each_line(|line| line.rsplit(',').collect::<Vec<_>>().join(",")),
        each_line(|line| format!(",{line},")),
    ];
    let utf16 = format!("\u{feff}{PLAIN}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let (start, end) = PLAIN.as_bytes().split_at(30);
    let binaries = [
        utf16,
        gzip(PLAIN.as_bytes()),
        [gzip(start), gzip(end)].concat(),
    ];
    for file in texts.map(String::into_bytes).into_iter().chain(binaries) {
        let trace = parse(&file);
        assert_eq!(outline(&trace), PLAIN_OUTLINE, "{}", file.escape_ascii());
        assert!(trace.warnings.is_empty(), "{}", file.escape_ascii());
    }
}

#[test]
fn damage_is_reported_with_its_line_and_cause() {
    for (row, cause) in [
        (
            "a,9,lots,0",
            "`bytes` is \"lots\", which is not a whole number",
        ),
        (
            "a,9,-5,0",
            "`bytes` is \"-5\", which is not a whole number from 0 up",
        ),
        ("#REF!,9,8,0", "`op` is \"#REF!\""),
        ("a,9,,0", "`bytes` is empty"),
        ("a,9,40", "`stream` is empty"),
        ("a,9,4,096,0", "the row has 5 fields, but the header has 4"),
        (
            "a,9,18446744073709551615,0",
            "a size of 18446744073709551615 bytes is past the limit",
        ),
        ("a,2,8,0", "block 2 is allocated again"),
        ("f,1,,0", "block 1 is freed, but"),
        ("x\x1b,1,,0", "`op` is \"x\\u{1b}\""),
        ("a,\"9,8,0", "a quote is opened and never closed"),
    ] {
        for line_end in ["\n", "\r\n", "\r"] {
            let file = format!("title\n{PLAIN}\n{row}\ns,,,0\n").replace('\n', line_end);
            assert_refused(file, &format!("line 9: {cause}"));
        }
    }
    assert_refused(format!("{PLAIN}f,77,,0"), "line 7: block 77 is freed");
}

#[test]
fn other_files_are_named_for_what_they_are() {
    assert_refused("", "empty");
    assert_refused("op,id,bytes,stream\n", "no allocations");
    assert_refused(
        "op,id,size,stream\na,1,2,0\n",
        "the columns `op,id,bytes,stream`",
    );
    assert_refused(
        "op,id,bytes,bytes\na,1,2,0\n",
        "two columns named \"bytes\"",
    );
    assert_refused("name,age\nAda,36\n", "not a trace");
    assert_refused(b"PK\x03\x04", "spreadsheet");
    assert_refused(RECORDING.replace("trace 1", "trace 3"), "format version 3");
}

#[test]
fn input_past_a_limit_is_refused() {
    let endless = |byte| {
        read(
            std::io::Read::chain(PLAIN.as_bytes(), std::io::repeat(byte)),
            None,
        )
    };
    for (byte, limit) in [
        (b'a', "longer than the limit"),
        (b',', "more columns"),
        (b'\n', "more lines without data"),
    ] {
        assert!(format!("{:#}", endless(byte).unwrap_err()).contains(limit));
    }
    assert_refused(
        format!("{PLAIN}a,8,{0},0\na,9,{0},0\n", limits::BYTES),
        "add up to more than the limit",
    );
    let waits: String = (0..=limits::STREAMS)
        .map(|stream| format!("s,,,{stream}\n"))
        .collect();
    assert_refused(format!("{PLAIN}{waits}"), "more streams than the limit");
}

#[test]
fn a_recording_keeps_owners_pages_and_refusals() {
    let trace = parse(RECORDING);
    assert_eq!(
        (trace.format, trace.device, trace.duration_us()),
        (Format::Recording, 1, 40)
    );
    let names: Vec<_> = trace
        .blocks
        .iter()
        .map(|block| trace.owners.name(block.owner).unwrap())
        .collect();
    assert_eq!(names, ["app::load (main.rs:12)", "cache, \"hot\""]);
    assert_eq!(trace.owners.pool(trace.blocks[1].owner), "kv");
    assert_eq!(trace.blocks[1].address, 0x7f00_0000_0400);
    assert_eq!(trace.peak().level.reserved, 2 << 20);
    assert!(matches!(
        trace.events[4].action,
        Action::OutOfMemory {
            bytes: 9_000_000,
            available: 123,
            ..
        }
    ));
}

#[test]
fn a_file_cut_off_at_any_byte_gives_the_rows_before_the_cut() {
    let sizes = |trace: Trace| -> Vec<_> { trace.blocks.iter().map(|block| block.bytes).collect() };
    for file in [PLAIN, RECORDING, RMM] {
        let whole = sizes(parse(file));
        let is_enough = |&length: &usize| read(&file.as_bytes()[..length], None).is_ok();
        for length in (0..).find(is_enough).unwrap()..file.len() {
            let cut = &file[..length];
            assert!(whole.starts_with(&sizes(parse(cut))), "{cut:?}");
        }
    }
    let trace = parse(format!("{PLAIN}a,4,10"));
    assert_eq!(outline(&trace), PLAIN_OUTLINE);
    assert_eq!(
        trace.warnings,
        ["the file is cut off in line 7, which is left out"]
    );
}

#[test]
fn a_compressed_file_that_is_cut_off_gives_its_start() {
    let rows: String = (10..20_000).map(|id| format!("a,{id},{id},0\n")).collect();
    let zipped = gzip(format!("{PLAIN}{rows}").as_bytes());
    for length in [500, zipped.len() / 2, zipped.len() - 100] {
        let trace = parse(&zipped[..length]);
        assert!(trace.warnings[0].contains("cut off"));
        assert!(
            trace.blocks[3..]
                .iter()
                .map(|block| block.bytes)
                .eq(10..trace.blocks.len() as u64 + 7)
        );
    }
}

#[test]
fn the_busiest_card_is_taken_unless_another_is_asked_for() {
    let file = format!("{RECORDING}a,3,77,1,0,0x1000,60,,,,\n");
    let trace = parse(&file);
    assert_eq!(trace.device, 1);
    assert!(trace.warnings[0].contains("devices 0, 1"));
    assert_eq!(outline(&read(file.as_bytes(), Some(0)).unwrap()), "+77@0");
    assert!(
        read(file.as_bytes(), Some(5))
            .unwrap_err()
            .to_string()
            .contains("only on 0, 1")
    );
}

#[test]
fn an_rmm_log_counts_older_blocks_and_crosses_midnight() {
    let trace = parse(RMM);
    assert_eq!(outline(&trace), "+1000@1 +256@0 -1000@1 -256@0");
    assert_eq!((trace.format, trace.duration_us()), (Format::Rmm, 40));
    assert_refused(
        format!("{RMM}7,0,free,0x1000,256,0\n"),
        "line 6: 0x1000 is freed twice",
    );
}

#[test]
fn a_minimalloc_lifetime_excludes_upper_and_includes_end() {
    assert_eq!(
        outline(&parse(MINIMALLOC)),
        "+4@0 +16@0 -4@0 +8@0 -8@0 -16@0"
    );
    assert_eq!(
        parse(format!("{MINIMALLOC}Total,3,21,28\n")).blocks.len(),
        3
    );
    let inclusive = MINIMALLOC.replace("id,lower,upper", "buffer_id,begin,end");
    assert_eq!(parse(inclusive).peak().level.live, 28);
    assert_refused(
        format!("{MINIMALLOC}b4,5,-1,1\n"),
        "line 5: `upper` is before `lower`",
    );
}

#[test]
fn text_that_starts_with_a_hash_does_not_make_its_row_a_comment() {
    let comments = "# sizes, 2024\n# one, two, three, four\n";
    let trace = parse(format!(
        "{MINIMALLOC}{comments}#1,0,5,900000000\n#2,20,21,1\n"
    ));
    assert_eq!(
        (trace.blocks.len(), trace.peak().level.live),
        (5, 900_000_024)
    );
    let [warning] = &trace.warnings[..] else {
        panic!("{:?}", trace.warnings)
    };
    assert!(warning.starts_with("line 7 starts with `#`"), "{warning}");

    let trace = parse("label,op,id,bytes\n#hot,a,1,8\n,#a,2,8\n# the end,,,\n");
    assert_eq!(labels(&trace), ["#hot"]);
    assert_refused(format!("{MINIMALLOC}#1,0,5,lots\n"), "line 5: `size` is");
    assert_refused(
        format!("{PLAIN}# a, \"b\na,4,8,0\n# c\"\n"),
        "line 7: a quote is opened in a comment",
    );
}

#[test]
fn text_that_is_not_utf_8_is_refused_with_the_cure() {
    for (file, column) in [
        (
            &b"op,id,bytes,label\na,1,8,f\xfcr\na,2,8,f\xf6r\n"[..],
            "label",
        ),
        (b"op,id,bytes,pool\na,1,8,f\xfcr\n", "pool"),
        (b"id,lower,upper,size\nf\xfcr,0,1,8\n", "id"),
    ] {
        let cause = "is \"f\u{fffd}r\", which is not UTF-8; save the file as UTF-8";
        assert_refused(file, &format!("line 2: `{column}` {cause}"));
    }
    let file = "op,id,bytes,label\na,1,8,für\na,2,8,för\n";
    assert_eq!(labels(&parse(file)), ["für", "för"]);
    let cut_in_a_character = parse(&file.as_bytes()[..file.len() - 3]);
    assert_eq!(labels(&cut_in_a_character), ["für"]);
}

#[test]
fn every_column_is_read_or_named() {
    let trace = parse("op,id,bytes,stream_id,device_id,queue,\na,1,8,4,2,x\na,2,9,5,2,y\n");
    assert_eq!((&*outline(&trace), trace.device), ("+8@0 +9@1", 2));
    assert!(trace.warnings[0].starts_with("these columns are not read: \"queue\";"));
    let both = parse("op,id,bytes,stream_id,stream\na,1,8,4,0\n");
    assert!(both.warnings[0].contains("not read: \"stream_id\";"));
    let rmm = parse(RMM.replace("Stream", "Stream_Id"));
    assert_eq!((rmm.streams, rmm.warnings.len()), (2, 0));
    let solved = parse("id,lower,upper,size,alignment,offset,count\nb,0,1,8,1,0,3\n");
    assert!(solved.warnings[0].contains("not read: \"count\";"));
}

#[test]
fn spaces_inside_quotes_and_words_stay() {
    let trace = parse("op, id, bytes, label\na, 1, 8, \"k, \"\"v\"\"\"\na, 2, 8, 5\" disk\n");
    assert_eq!(labels(&trace), ["k, \"v\"", "5\" disk"]);
}

#[test]
fn an_rmm_log_may_say_deallocate() {
    let file = format!("{RMM}7,0,free,(nil),0,0\n").replace("free", "deallocate");
    assert_eq!(outline(&parse(file)), "+1000@1 +256@0 -1000@1 -256@0");
}

#[test]
fn only_version_2_marks_text_with_an_apostrophe() {
    let trace = parse(WITH_DRIVER);
    assert_eq!(labels(&trace), ["=für", "'s"]);
    assert_eq!(trace.owners.pool(trace.blocks[1].owner), "-kv");
    let older = parse(RECORDING.replace("\"cache", "\"'=cache"));
    assert_eq!(labels(&older)[1], "'=cache, \"hot\"");
}

#[test]
fn a_block_of_the_drivers_adds_no_stream() {
    let trace = parse(WITH_DRIVER);
    assert_eq!(
        (&*outline(&trace), trace.streams),
        ("+4096@0 +512@0 -4096@0", 1)
    );
    assert_eq!([0, 1].map(|id| trace.is_by_driver(id)), [true, false]);
}
