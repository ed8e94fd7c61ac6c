//! A chat server with a bug: it keeps each conversation's key-value cache for ever. It has no labels
//! and no logger. Each line of standard input is a new conversation, and every weight is zero.
//!
//! ```text
//! tallow sim --gpu rtx4090 -- cargo build --release -p leak --features cuda
//! while sleep 1; do echo hello; done |
//!     tallow sim --gpu rtx4090 --no-owners -- cargo run --release -p leak --features cuda
//! ```

use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama};
use tallow_candle::Device;

const SYSTEM_PROMPT_TOKENS: usize = 128;
const REPLY_TOKENS: usize = 32;

struct Server {
    device: Device,
    config: Config,
    model: Llama,
    conversations: Vec<Cache>,
}

fn main() -> anyhow::Result<()> {
    let mut server = Server::load()?;
    for line in std::io::stdin().lines() {
        match server.reply(&line?) {
            Ok(tokens) => println!("{} tokens", tokens.len()),
            Err(error) => println!("error: {error}"),
        }
    }
    Ok(())
}

// Here `main` is their only caller, and without line tables they would count as a part of it.
impl Server {
    #[inline(never)]
    fn load() -> anyhow::Result<Self> {
        let (device, config) = (Device::new_cuda(0)?, Config::config_7b_v2(false));
        Ok(Self {
            model: Llama::load(VarBuilder::zeros(DType::F16, &device), &config)?,
            device,
            config,
            conversations: Vec::new(),
        })
    }

    #[inline(never)]
    fn reply(&mut self, message: &str) -> anyhow::Result<Vec<u32>> {
        let mut cache = Cache::new(true, DType::F16, &self.config, &self.device)?;
        let mut text = vec![1; SYSTEM_PROMPT_TOKENS];
        text.extend(message.bytes().map(u32::from));
        let mut position = 0;
        for _ in 0..REPLY_TOKENS {
            let unread = Tensor::new(&text[position..], &self.device)?.unsqueeze(0)?;
            let logits = self.model.forward(&unread, position, &mut cache)?;
            position = text.len();
            text.push(logits.squeeze(0)?.argmax(0)?.to_scalar()?);
        }
        self.conversations.push(cache);
        Ok(text.split_off(text.len() - REPLY_TOKENS))
    }
}
