//! The series by pool, as Prometheus gets them.

use cudarc::driver::CudaContext;
use metrics_exporter_prometheus::PrometheusBuilder;
use tallow_sim::{GIB, MIB, Settings};

tallow::link!();

#[test]
fn pools_of_one_name_add_up_and_one_that_has_gone_reads_zero() {
    tallow_sim::isolated(Settings::new().cards([GIB]), |_| {
        let device = tallow::device(0).unwrap();
        let recorder = PrometheusBuilder::new().install_recorder().unwrap();
        let mib_of = |pool: &str| {
            device.publish_metrics();
            let text = recorder.render();
            ["allocated", "reserved", "limit"].map(|figure| {
                let series = format!("tallow_pool_{figure}_bytes{{device=\"0\",pool={pool:?}}} ");
                let value = text.lines().find_map(|line| line.strip_prefix(&series));
                let value = value.unwrap_or_else(|| panic!("no {series} in {text}"));
                value.parse::<u64>().unwrap() / MIB
            })
        };
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let block = |mib: usize| stream.alloc_zeros::<u8>(mib << 20).unwrap();
        let request = |mib| {
            let pool = device.create_pool("request");
            pool.set_limit(Some((100 * MIB).into())).unwrap();
            (device.with_pool(&pool, || block(mib)).unwrap(), pool)
        };

        let _weights = block(64);
        let ((first, first_pool), second) = (request(32), request(48));
        drop(first);
        assert_eq!(mib_of("default"), [64, 64, 1024]);
        assert_eq!(mib_of("request"), [48, 80, 200]);

        drop((first_pool, second));
        stream.synchronize().unwrap();
        assert_eq!(mib_of("request"), [0; 3]);
    });
}
