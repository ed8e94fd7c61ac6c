//! The layers of a model, which a program uses one at a time.

use std::cell::{Cell, RefCell, RefMut};
use std::fmt;
use std::ops::{Deref, DerefMut};

use super::ring::Ring;
use crate::books::Entry;
use crate::{Adapter, ByOrdinal, Device, Error, Pool, Status, runtime};

/// The layers of a model, some of which may be on the card only while they are used. See
/// [`Loader::load_layers`](crate::Loader::load_layers).
///
/// It can move to another thread, but two cannot share it:
///
/// ```compile_fail,E0277
/// # let device = tallow::device(0)?;
/// let layers = device.loader().load_layers(2, Ok::<_, tallow::Error>)?;
/// std::thread::scope(|scope| _ = scope.spawn(|| layers.len()));
/// # Ok::<(), tallow::Error>(())
/// ```
///
/// If any layer streams, dropping it waits for the work that uses that layer.
pub struct Layers<L, A: Adapter = ByOrdinal> {
    values: RefCell<Vec<L>>,
    /// `None` if all are resident.
    ring: Option<RefCell<Ring>>,
    count: usize,
    streaming: usize,
    /// The layer that was entered last.
    current: Cell<usize>,
    device: Device<A>,
    /// Where they are counted.
    home: Pool,
}

/// The use of one of the [`Layers`], to which it derefs. The layer's tensors may be used until it is
/// dropped, by this thread alone.
pub struct Turn<'a, L, A: Adapter = ByOrdinal> {
    layers: &'a Layers<L, A>,
    value: RefMut<'a, L>,
}

impl<L, A: Adapter> Layers<L, A> {
    pub(super) fn new(device: &Device<A>, values: Vec<L>, ring: Option<Ring>) -> Self {
        let streams = |&index: &usize| ring.as_ref().is_some_and(|ring| ring.streams(index));
        let layers = Self {
            count: values.len(),
            streaming: (0..values.len()).filter(streams).count(),
            ring: ring.map(RefCell::new),
            values: RefCell::new(values),
            current: Cell::new(0),
            device: device.clone(),
            home: device.serving_pool(),
        };
        layers.add_to_stats(1);
        layers
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.count
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// How many stay on the card. The others stream.
    pub fn resident(&self) -> usize {
        self.count - self.streaming
    }

    /// Begins the turn of the layer with this index. The host does not wait for its copy.
    ///
    /// Any order is right. One that goes forwards, goes backwards or repeats is foreseen, so that
    /// the copy runs beside the work of earlier layers.
    ///
    /// # Errors
    ///
    /// If there is no such layer, or another still has its turn. If the layer streams, also if a
    /// graph is being captured or the driver fails. It can be entered again later.
    pub fn enter(&self, index: usize) -> Result<Turn<'_, L, A>, A::Error> {
        self.try_to_enter(index).map_err(A::error)
    }

    fn try_to_enter(&self, index: usize) -> Result<Turn<'_, L, A>, Error> {
        let values = self.values.try_borrow_mut();
        let values = values.or(Err(Error::LayerInUse(self.current.get())))?;
        let count = self.count;
        let value = RefMut::filter_map(values, |all| all.get_mut(index));
        let value = value.or(Err(Error::NoLayer { index, count }))?;
        if let Some(ring) = &self.ring {
            self.device.gpu()?;
            (ring.borrow_mut().begin_turn(index)).map_err(|status| match status {
                Status::NOT_READY => {
                    Error::CannotStream("its stream is capturing a graph, has ended or has failed")
                }
                status => status.into(),
            })?;
        }
        self.current.set(index);
        let layers = self;
        Ok(Turn { layers, value })
    }

    fn add_to_stats(&self, sign: i64) {
        if let Ok(card) = self.home.card() {
            let change = Entry::Layers {
                resident: sign * self.resident() as i64,
                streaming: sign * self.streaming as i64,
            };
            card.lanes().record(self.home.inner(), [change]);
        }
    }
}

impl<L, A: Adapter> Drop for Layers<L, A> {
    fn drop(&mut self) {
        self.add_to_stats(-1);
        if runtime::is_forked() {
            std::mem::forget(self.ring.take());
        } else if self.ring.is_some() {
            // So that the ring's memory goes with the ring, and not at some later free.
            self.values.get_mut().clear();
            self.home.flushed();
        }
    }
}

impl<L, A: Adapter> fmt::Debug for Layers<L, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Layers({}, {} resident)", self.count, self.resident())
    }
}

impl<L, A: Adapter> Turn<'_, L, A> {
    /// Whether the layer leaves the card after its turn.
    ///
    /// It is not a method, which could hide one of the layer's own.
    pub fn streams(turn: &Self) -> bool {
        let Layers { ring, current, .. } = turn.layers;
        (ring.as_ref()).is_some_and(|ring| ring.borrow().streams(current.get()))
    }
}

impl<L, A: Adapter> Deref for Turn<'_, L, A> {
    type Target = L;

    fn deref(&self) -> &L {
        &self.value
    }
}

impl<L, A: Adapter> DerefMut for Turn<'_, L, A> {
    fn deref_mut(&mut self) -> &mut L {
        &mut self.value
    }
}

impl<L, A: Adapter> Drop for Turn<'_, L, A> {
    fn drop(&mut self) {
        let layers = self.layers;
        if let Some(ring) = (layers.ring.as_ref()).filter(|_| Self::streams(self)) {
            // The framework may have put the turn's work off.
            if layers.home.flushed().is_some() {
                ring.borrow_mut().end_turn();
            }
        }
    }
}

impl<L: fmt::Debug, A: Adapter> fmt::Debug for Turn<'_, L, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        L::fmt(self, f)
    }
}
