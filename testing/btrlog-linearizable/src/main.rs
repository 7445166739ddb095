//! The processes that the test kills: `node STORE DIRECTORY`, and `server STORE DIRECTORY SOCKET`.

mod server;

use std::net::Ipv4Addr;

use btrlog_node::{Config, Node};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Stdin ends with the test, however that ends.
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(0)
    });
    // A panic that ended only its thread would look like a lost answer.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::abort()
    }));
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [role, store, directory] if role == "node" => {
            let mut config = Config::new(store, directory, (Ipv4Addr::LOCALHOST, 0).into());
            config.journal_size = Some(64 << 20);
            let node = Node::start(config)?;
            println!("ready");
            Ok(node.wait()?)
        }
        [role, store, directory, socket] if role == "server" => server::run(store, directory, socket),
        _ => Err("only the test runs this: cargo test -p btrlog-linearizable".into()),
    }
}
