//! A ledger that survives `kill -9` unattended. Start it several times on one store, each with a directory of its own.
//! One process is the primary, and moves money. The others follow it, and one of them takes over when it falls silent.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use btrlog::blocking::Client;
use btrlog_kv::{Db, ErrorKind, Options, Result};

const ACCOUNTS: [&str; 4] = ["ada", "bob", "cy", "dee"];
const OPENING_BALANCE: u64 = 100;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [store, directory] = &arguments[..] else { return Err("usage: ledger STORE DIRECTORY".into()) };
    let log = Client::connect(store)?.create_if_missing("ledger", Default::default())?;
    let options = Options::default().log(log).lease(Duration::from_secs(1));
    loop {
        let Err(error) = serve(&options, directory);
        if !matches!(error.kind(), ErrorKind::Fenced | ErrorKind::Unavailable) {
            return Err(error.into());
        }
        // It was paused or cut off, and another process may be the primary by now.
        eprintln!("starting again: {error}");
    }
}

fn serve(options: &Options, directory: &str) -> Result<Infallible> {
    let db = options.open_replica(directory)?;
    println!("standby: {}", audit(&db)?);
    db.stand_by()?;
    println!("primary: {}", audit(&db)?);
    loop {
        // A transfer is acknowledged here, and not before.
        println!("{}", transfer(&db)?);
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Moves a random amount. Both balances and the receipt commit together, or none of them does.
fn transfer(db: &Db) -> Result<String> {
    let random = |bound: usize| RandomState::new().hash_one(()) as usize % bound;
    let first = random(ACCOUNTS.len());
    let (from, to) = (ACCOUNTS[first], ACCOUNTS[(first + 1 + random(ACCOUNTS.len() - 1)) % ACCOUNTS.len()]);
    let wanted = 1 + random(20) as u64;
    db.transact(|transaction| {
        let funds = decode(transaction.get(from)?, OPENING_BALANCE);
        let amount = wanted.min(funds);
        transaction.put(from, (funds - amount).to_be_bytes())?;
        transaction.put(to, (decode(transaction.get(to)?, OPENING_BALANCE) + amount).to_be_bytes())?;

        let number = decode(transaction.get("transfers")?, 0) + 1;
        let receipt = format!("transfer {number}: {amount} from {from} to {to}");
        transaction.put("transfers", number.to_be_bytes())?;
        transaction.put(format!("receipt/{number:020}"), &receipt)?;
        Ok(receipt)
    })
}

/// Adds up the balances as they were at one moment.
fn audit(db: &Db) -> Result<String> {
    let view = db.begin_read()?;
    let total = ACCOUNTS.iter().map(|name| Ok(decode(view.get(name)?, OPENING_BALANCE))).sum::<Result<u64>>()?;
    Ok(format!("{total} in all after {} transfers", decode(view.get("transfers")?, 0)))
}

fn decode(value: Option<Vec<u8>>, default: u64) -> u64 {
    value.map_or(default, |bytes| u64::from_be_bytes(bytes.try_into().expect("a number has 8 bytes")))
}
