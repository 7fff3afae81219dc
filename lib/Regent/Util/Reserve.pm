package Regent::Util::Reserve;

use v5.26;
use warnings;
use experimental 'signatures';

# Disk space that is set aside in a cluster's directory, so that a failover works when the disk is full.
#
# Whatever filled the disk is usually still writing, and takes any block that is freed. So a document is written
# over a spare file, which then takes its name, and the file that it replaces becomes a spare: no block changes
# hands. Data of unknown size cannot be kept that way, and is given blocks of one large file, just before each write.

use Exporter 'import';
use Fcntl qw(O_APPEND O_CREAT O_TRUNC O_WRONLY);
use IO::Handle;
use List::Util qw(first max);
use List::UtilsBy 'min_by';
use Path::Tiny 'path';
use Time::HiRes ();

our @EXPORT_OK = qw(is_disk_full);

use Class::Tiny 'directory';

use constant { SPARES => 8, SPARE_BYTES => 128 * 1024, BULK_BYTES => 8 * 1024 * 1024, STEP_BYTES => 64 * 1024 };

# Of the call that has just failed.
sub is_disk_full () { return $!{ENOSPC} || $!{EDQUOT} }

# Takes what is missing. Of a disk that is too small for all of it, half is left free.
sub fill ($self) {
    for my $spare ($self->_spares) {
        next if _grow($spare, SPARE_BYTES);
        unlink $spare;
        return 0;
    }
    my $had = -s $self->_bulk;
    return 1 if _grow($self->_bulk, BULK_BYTES);
    truncate $self->_bulk, $had || int((-s $self->_bulk || 0) / 2);
    return 0;
}

sub bytes_left ($self) { return -s $self->_bulk || 0 }

# Frees at least $bytes, or all that is left. Returns false, with $! untouched, if nothing was left.
sub release ($self, $bytes) {
    local $!;    ## no critic (RequireInitializationForLocalVars)
    my $left = $self->bytes_left or return 0;
    return truncate $self->_bulk, max 0, $left - $bytes - STEP_BYTES;
}

# Like open and syswrite, but these two draw on the reserve.
sub create ($self, $path) {
    my $handle;
    until (sysopen $handle, $path, O_WRONLY | O_CREAT | O_TRUNC) {
        return if !is_disk_full() || !$self->_give_up_a_spare;
    }
    return $handle;
}

sub append ($self, $handle, $bytes) {
    while (length $bytes) {
        my $written = syswrite $handle, $bytes;
        return 0 if !$written && !(is_disk_full() && $self->release(length $bytes));
        substr $bytes, 0, $written // 0, '';
    }
    return 1;
}

# Writes text that may end in blanks over a spare, unless only $keep are left. Returns the spare's path.
sub write_spare ($self, $text, $keep) {
    my @spares = grep { -e } $self->_spares;
    return if @spares <= $keep || length $text > SPARE_BYTES;

    # The one that has rested longest, since a command may still be reading what was a document a moment ago.
    my $spare = min_by { (Time::HiRes::stat($_))[10] } @spares;
    sysopen my $handle, $spare, O_WRONLY or return;
    my $written = syswrite $handle, pack 'A' . SPARE_BYTES, $text;
    return ($written // 0) == SPARE_BYTES && $handle->sync && close($handle) ? $spare : undef;
}

# Runs $change, which replaces or removes $file. If that file had been a spare, it becomes one again.
sub recycling ($self, $file, $change) {
    return $change->() if (-s $file // 0) != SPARE_BYTES;
    my $held = $self->directory . '/reserve-held';
    unlink $held;
    link $file, $held;
    my $is_changed = $change->();

    local $!;    ## no critic (RequireInitializationForLocalVars)
    my $vacancy = $is_changed && first { !-e } $self->_spares;
    $vacancy ? rename $held, $vacancy : unlink $held;
    return $is_changed;
}

sub _bulk ($self) { return $self->directory . '/reserve' }

sub _spares ($self) {
    return map { $self->directory . "/reserve-$_" } 1 .. SPARES;
}

# A disk can also run out of inodes. The journal and the state need three spares between them.
sub _give_up_a_spare ($self) {
    local $!;    ## no critic (RequireInitializationForLocalVars)
    my @spares = grep { -e } $self->_spares;
    return @spares > 3 && unlink $spares[-1];
}

# With noise, which a file system cannot compress.
sub _grow ($file, $size) {
    my $missing = $size - (-s $file || 0);
    return 1 if $missing <= 0;
    sysopen my $handle, $file, O_WRONLY | O_CREAT | O_APPEND or return 0;
    read path('/dev/urandom')->openr_raw, my $noise, SPARE_BYTES;
    $missing -= syswrite($handle, $noise, $missing) || return 0 while $missing > 0;
    return close $handle;
}

1;
