//! An answer that took no lock the last time still follows every change, on any thread.

use super::*;
use tallow_sim::cuda::Context;

const CURRENT: Context = Context(0);

#[test]
fn capture_status_follows_captures_and_ends_of_streams() {
    on_card(|sim, cuda| {
        let first = cuda.create_stream().unwrap();
        let second = cuda.create_blocking_stream().unwrap();
        let statuses = || [first, second, Stream::NULL].map(|stream| cuda.capture_status(stream));
        assert_eq!([statuses(), statuses()], [[Ok(0); 3]; 2]);
        on_thread(cuda, || cuda.begin_capture(first, CaptureMode::Relaxed)).unwrap();
        assert_eq!(statuses(), [Ok(1), Ok(0), Ok(0)]);
        on_thread(cuda, || fence(cuda, first, second));
        assert_eq!(
            statuses(),
            [Ok(1), Ok(1), Err(Code::STREAM_CAPTURE_IMPLICIT)]
        );
        cuda.end_capture(first).unwrap();
        assert_eq!(statuses(), [Ok(0); 3]);
        on_thread(cuda, || cuda.destroy_stream(first)).unwrap();
        assert_eq!(statuses(), [Err(Code::INVALID_HANDLE), Ok(0), Ok(0)]);
        broke(sim, &[Rule::StaleHandle]);
        assert_eq!(sim.calls("cuStreamIsCapturing"), 18);
    });
}

#[test]
fn answers_follow_the_current_context() {
    on_card(|sim, cuda| {
        let ask = || (cuda.context_id(CURRENT), cuda.capture_status(OWN));
        let first = ask();
        assert_eq!(ask(), first);
        cuda.bind(1).unwrap();
        assert_ne!(ask().0, first.0);
        cuda.set_current(CURRENT).unwrap();
        assert_eq!(
            ask(),
            (Err(Code::INVALID_CONTEXT), Err(Code::INVALID_CONTEXT))
        );
        cuda.bind(0).unwrap();
        assert_eq!(ask(), first);
        on_thread(cuda, || cuda.runtime_reset()).unwrap();
        let gone = Code::CONTEXT_IS_DESTROYED;
        assert_eq!(ask(), (Err(gone), Err(gone)));
        cuda.runtime_free(0).unwrap();
        assert_ne!(ask().0.unwrap(), first.0.unwrap());
        assert_eq!(sim.calls("cuCtxGetId"), 7);
    });
}

#[test]
fn injected_failures_and_the_end_of_main_reach_them() {
    on_card(|sim, cuda| {
        let ask = || {
            let mode = cuda.exchange_capture_mode(CaptureMode::Global);
            [
                cuda.context_id(CURRENT).err(),
                cuda.capture_status(OWN).err(),
                mode.err(),
            ]
        };
        assert_eq!([ask(), ask()], [[None; 3]; 2]);
        sim.fail_nth(6, Code::UNKNOWN);
        assert_eq!(
            [ask(), ask()],
            [[None; 3], [None, Some(Code::UNKNOWN), None]]
        );
        assert_eq!(ask(), [None; 3]);
        sim.shut_down();
        assert_eq!(ask(), [Some(Code::DEINITIALIZED); 3]);
    });
}

#[test]
fn a_stream_id_follows_a_reused_handle_and_still_spoils_a_capture() {
    on_card(|_, cuda| {
        let stream = cuda.create_stream().unwrap();
        let first = cuda.stream_id(stream).unwrap();
        assert_eq!(cuda.stream_id(stream), Ok(first));
        on_thread(cuda, || cuda.destroy_stream(stream)).unwrap();
        assert_eq!(on_thread(cuda, || cuda.create_stream()), Ok(stream));
        assert_ne!(cuda.stream_id(stream).unwrap(), first);
        on_thread(cuda, || cuda.begin_capture(stream, CaptureMode::Relaxed)).unwrap();
        assert_eq!(
            cuda.stream_id(stream),
            Err(Code::STREAM_CAPTURE_UNSUPPORTED)
        );
        assert_eq!(cuda.capture_status(stream), Ok(2));
    });
}
