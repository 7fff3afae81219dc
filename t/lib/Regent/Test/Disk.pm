package Regent::Test::Disk;

use v5.26;
use warnings;
use experimental 'signatures';

# An ext4 image on a loop device, which can lose what was not synced. It is mounted in a lab's own mount namespace,
# and the loop device clears itself, so neither outlives the test, however that ends.

use Regent::Test::Util qw(program run_or_die);

use Class::Tiny qw(directory), { megabytes => 2048 };

sub is_possible () { return -w '/dev/loop-control' && program('mkfs.ext4') }

sub image       ($self) { return $self->directory->child('disk.img') }
sub mount_point ($self) { return $self->directory->child('disk') }

sub BUILD ($self, $) {
    die "a disk needs a lab\n" if !$ENV{REGENT_IN_LAB};
    truncate $self->image->openw_raw, $self->megabytes * 2**20 or die "truncate: $!";

    # Left to the kernel, the inode tables would be written in the background, also while the image is copied.
    run_or_die(program('mkfs.ext4'), qw(-q -b 4096 -N 8192 -J size=16 -E lazy_itable_init=0), $self->image);
    $self->mount_point->mkpath;
    return $self->mount;
}

# With so long a commit interval, little but what a program syncs reaches the image.
sub mount ($self) {
    run_or_die(qw(mount -t ext4 -o), 'loop,commit=300', $self->image, $self->mount_point);
    return $self->{is_mounted} = 1;
}

sub unmount ($self) { return delete $self->{is_mounted} && run_or_die(qw(umount --lazy), $self->mount_point) }

sub sync ($self) { return run_or_die(qw(sync --file-system), $self->mount_point) }

# Unmounting writes the page cache out, so the copy is taken before, and replaces the image after.
sub lose_cache ($self) {
    my $copy = $self->directory->child('disk.copy');
    run_or_die(qw(cp --sparse=always), $self->image, $copy);
    $self->unmount;
    return $copy->move($self->image);
}

1;
