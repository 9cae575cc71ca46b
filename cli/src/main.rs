/// RocksDB uses it too. Under a flood of large messages, glibc's allocator holds on to three times what is in use.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    pombal::cli::main()
}
