//! Graphs: their memory nodes, the user objects that they keep alive, and replays.
//!
//! A replay queues the nodes on one stream in the order of their capture, which is one of the
//! orders that the graph allows.

use std::sync::Arc;

use super::Driver;
use super::card::{GRANULARITY, round_up};
use super::memory::Origin;
use super::stream::Key;
use super::work::{Callback, HostCall, Job};
use crate::protocol::Code;
use crate::support::clock::Clock;
use crate::support::table::Handle;
use crate::{Result, valid};

/// `CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH`.
const AUTO_FREE: u64 = 1;
/// `CU_GRAPH_USER_OBJECT_MOVE`.
const MOVE: u32 = 1;

#[derive(Clone)]
pub enum Node {
    Job(Job),
    Host(HostCall),
    Allocate(u64),
    Free(u64),
}

#[derive(Clone, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    /// The user objects that the graph holds, with its number of references to each.
    objects: Vec<(Handle, u64)>,
}

impl Graph {
    fn allocations(&self) -> impl Iterator<Item = u64> {
        self.nodes.iter().filter_map(|node| match node {
            Node::Allocate(address) => Some(*address),
            _ => None,
        })
    }
}

pub struct Executable {
    graph: Arc<Graph>,
    frees_on_launch: bool,
    /// The launches so far. The next one waits for them.
    launches: Clock,
}

pub struct UserObject {
    destructor: HostCall,
    references: u64,
    /// The launches that must finish before the destructor runs.
    launches: Clock,
}

impl Driver {
    pub fn create_graph(&mut self) -> Handle {
        self.graphs.insert(Graph::default())
    }

    pub fn graph(&mut self, graph: Handle) -> Result<&mut Graph> {
        if self.graphs.get(graph).is_none() {
            self.stale("graph", graph);
            return Err(Code::INVALID_VALUE);
        }
        Ok(&mut self.graphs[graph])
    }

    pub fn destroy_graph(&mut self, handle: Handle) -> Result {
        self.graph(handle)?;
        valid(!self.captures.values().any(|c| c.graph == handle))?;
        let graph = self.graphs.remove(handle).expect("it was checked");
        self.let_go(&graph, &Clock::default());
        Ok(())
    }

    pub fn instantiate(&mut self, graph: Handle, flags: u64) -> Result<Handle> {
        let graph = Arc::new(self.graph(graph)?.clone());
        for &(object, count) in &graph.objects {
            self.user_objects[object].references += count;
        }
        for address in graph.allocations() {
            *self.graph_memory(address).1 += 1;
        }
        Ok(self.executables.insert(Executable {
            graph,
            frees_on_launch: flags & AUTO_FREE != 0,
            launches: Clock::default(),
        }))
    }

    fn check_executable(&mut self, executable: Handle) -> Result {
        if self.executables.get(executable).is_none() {
            self.stale("executable graph", executable);
            return Err(Code::INVALID_VALUE);
        }
        Ok(())
    }

    pub fn destroy_executable(&mut self, handle: Handle) -> Result {
        self.check_executable(handle)?;
        let executable = self.executables.remove(handle).expect("it was checked");
        self.let_go(&executable.graph, &executable.launches);
        Ok(())
    }

    /// Drops what a graph holds. Destructors wait for `launches`.
    fn let_go(&mut self, graph: &Graph, launches: &Clock) {
        for &(object, count) in &graph.objects {
            self.user_objects[object].launches.join(launches);
            self.drop_references(object, count);
        }
        for address in graph.allocations() {
            let (&mut is_live, owners) = self.graph_memory(address);
            *owners -= 1;
            self.set_graph_memory_live(address, is_live);
        }
    }

    /// Takes the memory that a launch will need, and runs nothing.
    pub fn upload_graph(&mut self, executable: Handle, stream: Handle) -> Result {
        self.check_executable(executable)?;
        let key = self.operate(stream)?;
        self.refuse_capturing(key)?;
        self.grow_graph_memory(&self.executables[executable].graph.clone())?;
        self.order_behind(key, &self.executables[executable].launches.clone());
        Ok(())
    }

    pub fn launch_graph(&mut self, executable: Handle, stream: Handle) -> Result {
        self.check_executable(executable)?;
        let key = self.operate(stream)?;
        self.refuse_capturing(key)?;
        let graph = self.executables[executable].graph.clone();
        self.prepare_graph_memory(&graph, self.executables[executable].frees_on_launch)?;
        self.order_behind(key, &self.executables[executable].launches.clone());
        let replayed = graph
            .nodes
            .iter()
            .try_for_each(|node| self.replay(key, node));
        self.executables[executable].launches = self.work_on(key).clone();
        replayed
    }

    fn replay(&mut self, key: Key, node: &Node) -> Result {
        match *node {
            Node::Job(ref job) => _ = self.queue_job(key, job, false),
            Node::Host(call) => self.queue_host_call(key, call),
            Node::Allocate(address) => self.set_graph_memory_live(address, true),
            Node::Free(address) => {
                let timeline = self.streams[key].timeline;
                self.free(address, |driver, stamp| {
                    driver.timelines.is_behind(timeline, stamp)
                })?;
            }
        }
        Ok(())
    }

    /// Frees what the last launch left live, and takes what this one needs.
    fn prepare_graph_memory(&mut self, graph: &Graph, frees_on_launch: bool) -> Result {
        for address in graph.allocations() {
            valid(frees_on_launch || !*self.graph_memory(address).0)?;
            self.set_graph_memory_live(address, false);
        }
        self.grow_graph_memory(graph)
    }

    /// Grows the graphs' cache to the peak of a launch, which reuses what the last one left live.
    fn grow_graph_memory(&mut self, graph: &Graph) -> Result {
        let mut used: Vec<_> = self.cards.iter().map(|card| card.graph_used).collect();
        for address in graph.allocations() {
            let (card, bytes) = self.graph_memory_size(address);
            used[card] -= bytes * u64::from(*self.graph_memory(address).0);
        }
        for node in &graph.nodes {
            let (Node::Allocate(address) | Node::Free(address)) = *node else {
                continue;
            };
            valid(matches!(self.origin(address)?, Origin::Graph { .. }))?;
            let (card, bytes) = self.graph_memory_size(address);
            used[card] = match node {
                Node::Allocate(_) => used[card] + bytes,
                _ => used[card].saturating_sub(bytes),
            };
            let reserved = self.cards[card].graph_reserved;
            let needed = round_up(used[card], GRANULARITY).max(reserved);
            self.resize(card, reserved, needed)?;
            self.cards[card].graph_reserved = needed;
        }
        Ok(())
    }

    /// Whether a memory node's allocation is live, and how many graphs own it.
    fn graph_memory(&mut self, address: u64) -> (&mut bool, &mut u64) {
        match self.regions.get_mut(&address).map(|r| &mut r.origin) {
            Some(Origin::Graph { is_live, owners }) => (is_live, owners),
            _ => unreachable!("an owner keeps the region"),
        }
    }

    fn graph_memory_size(&self, address: u64) -> (usize, u64) {
        let region = &self.regions[&address];
        let card = self.home(region).expect("graph memory is on a card");
        (card, region.end - address)
    }

    /// Also gives the addresses back once nothing can make them live again.
    pub(super) fn set_graph_memory_live(&mut self, address: u64, live: bool) {
        let (card, bytes) = self.graph_memory_size(address);
        let (is_live, &mut owners) = self.graph_memory(address);
        let was_live = std::mem::replace(is_live, live);
        self.cards[card].graph_used += bytes * u64::from(live);
        self.cards[card].graph_used -= bytes * u64::from(was_live);
        if !live && owners == 0 {
            self.displace(address);
        }
    }

    pub fn trim_graph_memory(&mut self, device: i32) -> Result {
        let card = self.card(device)?;
        let needed = round_up(self.cards[card].graph_used, GRANULARITY);
        self.resize(card, self.cards[card].graph_reserved, needed)?;
        self.cards[card].graph_reserved = needed;
        Ok(())
    }

    pub fn create_user_object(
        &mut self,
        destructor: HostCall,
        references: u32,
        flags: u32,
    ) -> Result<Handle> {
        // The one flag says that no call waits for the destructor, and it is required.
        valid(references > 0 && flags == 1)?;
        Ok(self.user_objects.insert(UserObject {
            destructor,
            references: references.into(),
            launches: Clock::default(),
        }))
    }

    fn user_object(&mut self, object: Handle, count: u32) -> Result<&mut UserObject> {
        valid(count > 0)?;
        if self.user_objects.get(object).is_none() {
            self.stale("user object", object);
            return Err(Code::INVALID_VALUE);
        }
        Ok(&mut self.user_objects[object])
    }

    /// Checks that the caller, and not some graph, holds `count` references.
    fn check_callers_references(&mut self, object: Handle, count: u32) -> Result {
        let references = self.user_object(object, count)?.references;
        let graphs = self.graphs.iter().map(|(_, graph)| graph);
        let graphs = graphs.chain(self.executables.iter().map(|(_, e)| &*e.graph));
        let held = graphs
            .flat_map(|graph| &graph.objects)
            .filter(|o| o.0 == object);
        if held.map(|o| o.1).sum::<u64>() + u64::from(count) > references {
            self.stale("reference to a user object", object);
            return Err(Code::INVALID_VALUE);
        }
        Ok(())
    }

    pub fn retain_user_object(&mut self, object: Handle, count: u32) -> Result {
        self.user_object(object, count)?.references += u64::from(count);
        Ok(())
    }

    pub fn release_user_object(&mut self, object: Handle, count: u32) -> Result {
        self.check_callers_references(object, count)?;
        self.drop_references(object, count.into());
        Ok(())
    }

    pub fn give_user_object(
        &mut self,
        graph: Handle,
        object: Handle,
        count: u32,
        flags: u32,
    ) -> Result {
        self.graph(graph)?;
        match flags {
            0 => self.retain_user_object(object, count)?,
            MOVE => self.check_callers_references(object, count)?,
            _ => return Err(Code::INVALID_VALUE),
        }
        self.graphs[graph].objects.push((object, count.into()));
        Ok(())
    }

    fn drop_references(&mut self, handle: Handle, count: u64) {
        self.user_objects[handle].references -= count;
        if self.user_objects[handle].references == 0 {
            let object = self.user_objects.remove(handle).expect("it was just used");
            self.schedule(Callback {
                call: object.destructor,
                after: object.launches,
                holds: None,
            });
        }
    }
}
