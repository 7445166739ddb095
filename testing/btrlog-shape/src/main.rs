//! Prints a line for each public item in a file of rustdoc's JSON. `compatibility/check-rust` runs it.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("give the path of rustdoc's JSON")?;
    let api = public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true).build()?;
    print!("{api}");
    Ok(())
}
