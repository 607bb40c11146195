//! Boots Debian's Linux 6.1 under qemu's emulator, with no network, and runs a script in it.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    process::{output, run},
    tools,
};

/// Gives the script loopback, and an ext4 file system on an NVMe drive at `/data`.
const PROLOGUE: &str = "#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin HOME=/tmp
mkdir -p /proc /sys /dev /tmp /data
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
ip link set lo up
for try in $(seq 100); do mount /dev/nvme0n1 /data 2>/dev/null && break; sleep 0.1; done
";

/// `$BOREHOLE_TEST_KERNEL`, or the newest 6.1 cloud kernel that apt offers.
pub fn kernel() -> Result<PathBuf> {
    if let Some(path) = env::var_os("BOREHOLE_TEST_KERNEL") {
        return Ok(path.into());
    }
    let folder = tools::cached("linux-6.1", |folder| {
        let pattern = r"^linux-image-6\.1\.0-[0-9]+-cloud-amd64-unsigned$";
        let listed = output(Command::new("apt-cache").args(["search", "--names-only", pattern]))
            .unwrap_or_default();
        let packages = listed.lines().filter_map(|line| line.split(' ').next());
        let package = packages.max_by_key(|name| (name.len(), *name)).context(
            "apt offers no Linux 6.1 (Debian 12 does, after apt-get update); set BOREHOLE_TEST_KERNEL to the vmlinuz of one",
        )?;
        fs::create_dir_all(folder)?;
        let unpack = r#"apt-get download "$0" && dpkg-deb -x *.deb files && mv files/boot/vmlinuz* vmlinuz && rm -r files *.deb"#;
        run(Command::new("sh").args(["-c", unpack, package]).current_dir(folder))
    })?;
    Ok(folder.join("vmlinuz"))
}

/// Copies a program to `/bin`, and the libraries that it needs to their own places.
fn install(root: &Path, name: &str, program: &Path) -> Result<()> {
    let needed = output(Command::new("ldd").arg(program)).unwrap_or_default();
    let libraries = needed
        .split_whitespace()
        .filter_map(|word| Some((Path::new(word), root.join(word.strip_prefix('/')?))));
    for (from, to) in libraries.chain([(program, root.join("bin").join(name))]) {
        fs::create_dir_all(to.parent().unwrap_or(root))?;
        fs::copy(from, to)?;
    }
    Ok(())
}

/// Returns what the console showed.
pub fn run_script(programs: &[(&str, PathBuf)], script: &str) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let root = folder.path().join("root");
    install(
        &root,
        "busybox",
        &tools::on_path("busybox").context("busybox is missing; install busybox-static")?,
    )?;
    for (name, program) in programs {
        install(&root, name, program)?;
    }
    fs::write(root.join("init"), format!("{PROLOGUE}{script}\npoweroff -f\n"))?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
    let inside = |program: PathBuf| {
        let mut command = Command::new(program);
        command.current_dir(&folder);
        command
    };
    output(
        inside("sh".into())
            .args(["-c", "cd root && find . | busybox cpio -o -H newc > ../initramfs"]),
    )?;
    output(
        inside(tools::on_path("mkfs.ext4").context("mkfs.ext4 is missing")?)
            .args(["-q", "drive", "2G"]),
    )?;
    let machine = "400 qemu-system-x86_64 -accel tcg -cpu max -m 2G -smp 2 -nographic -no-reboot -nic none \
        -initrd initramfs -drive file=drive,format=raw,if=none,id=drive -device nvme,serial=1,drive=drive";
    let mut qemu = inside("timeout".into());
    qemu.args(machine.split_whitespace())
        .args(["-append", "console=ttyS0 quiet panic=-1", "-kernel"])
        .arg(kernel()?);
    Ok(output(&mut qemu)?.replace('\r', ""))
}
