//! Capture, graphs and user objects.

use super::driver_status;
use super::pointers::Out;
use super::stream::{HostFunction, host_call};
use crate::call::{Call, Needs};
use crate::model::graph::Node;
use crate::protocol::Code;
use crate::support::table::Handle;
use crate::{Result, valid};

/// `CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD`.
const UPLOAD: u64 = 2;

/// `CUDA_GRAPH_INSTANTIATE_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Instantiation {
    flags: u64,
    upload_stream: Handle,
    error_node: Handle,
    result: u32,
}

export! { Needs::Init, driver_status;
    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(call, stream: Handle, mode: u32) {
        call.begin_capture(stream, mode, None)
    }
    fn cuStreamEndCapture | cuStreamEndCapture_ptsz(call, stream: Handle, graph: Out<Handle>) {
        end_capture(call, stream, graph)
    }
    fn cuStreamGetCaptureInfo_v2 | cuStreamGetCaptureInfo_v2_ptsz(
        call, stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>,
        nodes: Out<usize>, count: Out<usize>,
    ) {
        capture_info(call, stream, status, id, graph, &[nodes, count])
    }

    fn cuGraphCreate(call, graph: Out<Handle>) { graph.set_with(|| Ok(call.create_graph())) }
    fn cuGraphDestroy(call, graph: Handle) { call.destroy_graph(graph) }
    fn cuGraphGetNodes(call, graph: Handle, nodes: Out<Handle>, count: Out<usize>) {
        let found = call.graph(graph)?.nodes.iter().enumerate();
        let mut found: Vec<_> = found.map(|(index, node)| node_handle(index, node)).collect();
        if !nodes.is_null() {
            found.truncate(count.get()?);
            nodes.set_all(&found)?;
        }
        count.set(found.len())
    }
    fn cuGraphNodeGetType(_, node: Handle, kind: Out<u32>) {
        valid(node != 0)?;
        kind.set((node >> 4 & 0xf) as u32)
    }
    fn cuGraphInstantiateWithFlags(call, executable: Out<Handle>, graph: Handle, flags: u64) {
        executable.set_with(|| call.instantiate(graph, flags))
    }
    fn cuGraphInstantiate | cuGraphInstantiate_v2(call, executable: Out<Handle>, graph: Handle) {
        executable.set_with(|| call.instantiate(graph, 0))
    }
    fn cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(
        call, executable: Out<Handle>, graph: Handle, parameters: Out<Instantiation>,
    ) {
        let asked = parameters.get()?;
        executable.set_with(|| {
            let made = call.instantiate(graph, asked.flags)?;
            if asked.flags & UPLOAD != 0 {
                let uploaded = call.upload_graph(made, asked.upload_stream);
                uploaded.or_else(|code| call.destroy_executable(made).and(Err(code)))?;
            }
            Ok(made)
        })?;
        parameters.set(Instantiation { error_node: 0, result: 0, ..asked })
    }
    fn cuGraphExecDestroy(call, executable: Handle) { call.destroy_executable(executable) }
    fn cuGraphUpload | cuGraphUpload_ptsz(call, executable: Handle, stream: Handle) {
        call.upload_graph(executable, stream)
    }
    fn cuGraphLaunch | cuGraphLaunch_ptsz(call, executable: Handle, stream: Handle) {
        call.launch_graph(executable, stream)
    }
    fn cuDeviceGraphMemTrim(call, device: i32) { call.trim_graph_memory(device) }
    fn cuDeviceGetGraphMemAttribute(call, device: i32, attribute: u32, bytes: Out<u64>) {
        let card = &call.cards[call.card(device)?];
        match attribute {
            0 => bytes.set(card.graph_used),
            2 => bytes.set(card.graph_reserved),
            _ => Err(Code::NOT_SUPPORTED),
        }
    }

    fn cuUserObjectCreate(
        call, object: Out<Handle>, data: usize, destructor: HostFunction, count: u32, flags: u32,
    ) {
        object.set_with(|| call.create_user_object(host_call(destructor, data)?, count, flags))
    }
    fn cuUserObjectRetain(call, object: Handle, count: u32) {
        call.retain_user_object(object, count)
    }
    fn cuUserObjectRelease(call, object: Handle, count: u32) {
        call.release_user_object(object, count)
    }
    fn cuGraphRetainUserObject(call, graph: Handle, object: Handle, count: u32, flags: u32) {
        call.give_user_object(graph, object, count, flags)
    }
}

export! { Needs::Version(12030), driver_status;
    fn cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz(
        call, stream: Handle, graph: Handle, _nodes: usize, _edges: usize, _count: usize, mode: u32,
    ) {
        call.begin_capture(stream, mode, Some(graph))
    }
    fn cuStreamGetCaptureInfo_v3 | cuStreamGetCaptureInfo_v3_ptsz(
        call, stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>,
        nodes: Out<usize>, edges: Out<usize>, count: Out<usize>,
    ) {
        capture_info(call, stream, status, id, graph, &[nodes, edges, count])
    }
}

pub fn end_capture(call: &mut Call, stream: Handle, graph: Out<Handle>) -> Result {
    let ended = call.end_capture(stream);
    graph.offer(ended.unwrap_or(0));
    ended.map(drop)
}

/// `dependencies` are the results that describe the next node's inputs, which are given as none.
fn capture_info(
    call: &mut Call,
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
    graph: Out<Handle>,
    dependencies: &[Out<usize>],
) -> Result {
    match call.capture_of(stream)? {
        None => status.set(0),
        Some(capture) if !capture.is_valid => status.set(2),
        Some(capture) => {
            id.offer(capture.id);
            graph.offer(capture.graph);
            dependencies.iter().for_each(|result| result.offer(0));
            status.set(1)
        }
    }
}

/// Only a node's `CUgraphNodeType` can be asked for, so its handle carries that.
fn node_handle(index: usize, node: &Node) -> Handle {
    let kind = match node {
        Node::Job(_) => 0,
        Node::Host(_) => 3,
        Node::Allocate(_) => 10,
        Node::Free(_) => 11,
    };
    (index as u64 + 1) << 8 | kind << 4
}
