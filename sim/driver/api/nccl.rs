//! A stand-in for NCCL. A collective moves no data and waits for no other rank, but touches exactly
//! its buffers, on its stream.

use super::pointers::{In, Out};
use crate::call::{Call, Needs};
use crate::model::work::{Job, Touch};
use crate::protocol::Code;
use crate::support::table::Handle;
use crate::{Result, valid};

/// A communicator, which fits into its own handle.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Group {
    size: u16,
    rank: u16,
    card: u32,
}

/// The size and alignment of an `ncclUniqueId`, which is passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u8; 128]);

/// An `ncclResult_t`.
fn status(code: Code) -> u32 {
    if code == Code::INVALID_VALUE { 4 } else { 1 }
}

export! { Needs::ImplicitInit, status;
    fn ncclGetVersion(_, version: Out<i32>) { version.set(22_800) }
    fn ncclGetUniqueId(_, id: Out<Id>) { id.set(Id([1; 128])) }
    fn ncclCommInitRank | ncclCommInitRankConfig(
        call, group: Out<Group>, size: i32, _id: Id, rank: i32,
    ) {
        call.runtime_context()?;
        group.set(Group::new(size, rank, call.current_card()?)?)
    }
    fn ncclCommInitAll(call, groups: Out<Group>, size: i32, cards: In<i32>) {
        let group = |rank| {
            let card = call.card(cards.at(rank as usize).unwrap_or(rank))?;
            Group::new(size, rank, card)
        };
        groups.set_all(&(0..size).map(group).collect::<Result<Vec<_>>>()?)
    }
    fn ncclCommCount(_, group: Group, size: Out<i32>) { size.set(group.size.into()) }
    fn ncclCommUserRank(_, group: Group, rank: Out<i32>) { rank.set(group.rank.into()) }
    fn ncclCommCuDevice(_, group: Group, card: Out<u32>) { card.set(group.card) }
    fn ncclCommAbort | ncclCommDestroy | ncclCommFinalize | ncclGroupStart | ncclGroupEnd(_) {
        Ok(())
    }
    // The first needs to hear from the other ranks.
    fn ncclCommSplit | ncclRedOpCreatePreMulSum | ncclRedOpDestroy(_) { Err(Code::NOT_SUPPORTED) }

    fn ncclAllReduce(
        call, from: u64, to: u64, count: u64, kind: u32, _operation: u32, _group: Group,
        stream: Handle,
    ) {
        exchange(call, stream, kind, &[(from, count), (to, count)])
    }
    fn ncclReduce(
        call, from: u64, to: u64, count: u64, kind: u32, _operation: u32, root: i32, group: Group,
        stream: Handle,
    ) {
        exchange(call, stream, kind, &[(from, count), (to, group.at(root, count))])
    }
    fn ncclBroadcast(
        call, from: u64, to: u64, count: u64, kind: u32, root: i32, group: Group, stream: Handle,
    ) {
        exchange(call, stream, kind, &[(from, group.at(root, count)), (to, count)])
    }
    fn ncclAllGather(
        call, from: u64, to: u64, count: u64, kind: u32, group: Group, stream: Handle,
    ) {
        exchange(call, stream, kind, &[(from, count), (to, group.times(count))])
    }
    fn ncclReduceScatter(
        call, from: u64, to: u64, count: u64, kind: u32, _operation: u32, group: Group,
        stream: Handle,
    ) {
        exchange(call, stream, kind, &[(from, group.times(count)), (to, count)])
    }
    fn ncclSend | ncclRecv | ncclBcast(
        call, buffer: u64, count: u64, kind: u32, _peer: i32, _group: Group, stream: Handle,
    ) {
        exchange(call, stream, kind, &[(buffer, count)])
    }
}

impl Group {
    fn new(size: i32, rank: i32, card: usize) -> Result<Self> {
        valid((0..size).contains(&rank) && size <= u16::MAX.into())?;
        let (size, rank, card) = (size as u16, rank as u16, card as u32);
        Ok(Self { size, rank, card })
    }

    /// `count` on the rank `root`, and none on the others.
    fn at(self, root: i32, count: u64) -> u64 {
        count * u64::from(root == self.rank.into())
    }

    fn times(self, count: u64) -> u64 {
        count.saturating_mul(self.size.into())
    }
}

/// Each buffer comes with its number of elements, which are of the `ncclDataType_t` `kind`.
fn exchange(call: &mut Call, stream: Handle, kind: u32, buffers: &[(u64, u64)]) -> Result {
    let element_bytes = match kind {
        4 | 5 | 8 => 8,
        2 | 3 | 7 => 4,
        6 | 9 => 2,
        _ => 1,
    };
    let touch = |&(at, count): &(u64, u64)| Touch::range(at, count.saturating_mul(element_bytes));
    call.submit(stream, Job::kernel(buffers.iter().map(touch).collect()))
}
