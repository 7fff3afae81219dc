package Regent::Node::Binlog::File;

use v5.26;
use warnings;
use experimental 'signatures';

# One open binlog or relay log file, read through a window of fixed size.

use Exporter 'import';
use File::Basename 'basename';
use List::Util 'min';
use Regent::Node::Binlog::Event qw(MAGIC HEADER FORMAT ENCRYPTION);
use Regent::Node::Crc32 'crc32';
use Regent::Util::Error 'fail';

use constant WINDOW => 128 * 1024;

sub new ($class, $path) {
    open my $handle, '<:raw', $path or fail(unreadable => "cannot read $path: $!");    ## no critic (BriefOpen)
    return bless { path => $path, handle => $handle, size => -s $handle, window => '', window_at => 0 }, $class;
}

sub path ($self) { return $self->{path} }
sub name ($self) { return basename $self->{path} }
sub size ($self) { return $self->{size} }

sub release_window ($self) { undef $self->{window}; $self->{window} = ''; return }

# At most WINDOW bytes at a time.
sub bytes ($self, $offset, $length) {
    my $skip = $offset - $self->{window_at};
    return substr $self->{window}, $skip, $length if $skip >= 0 && $skip + $length <= length $self->{window};

    sysseek $self->{handle}, $offset, 0 or fail(unreadable => "cannot seek in $self->{path}: $!");
    defined sysread $self->{handle}, $self->{window}, WINDOW or fail(unreadable => "cannot read $self->{path}: $!");
    $self->{window_at} = $offset;
    $self->damaged($offset, 'it is shorter than its events say') if length $self->{window} < $length;
    return substr $self->{window}, 0, $length;
}

# The header at an offset, or nothing if the file ends before a whole header.
sub event_at ($self, $offset) {
    return if $offset + HEADER > $self->{size};
    my %event = (offset => $offset);
    @event{qw(type server_id length end)} = unpack 'x4 C V V V', $self->bytes($offset, HEADER);
    return \%event;
}

sub is_whole ($self, $event) { return $event->{offset} + $event->{length} <= $self->{size} }

# For the small events that describe a log.
sub contents ($self, $event) {
    $self->damaged($event->{offset}, 'an event has an impossible length') if $event->{length} > WINDOW;
    return $self->bytes($event->{offset}, $event->{length});
}

# For an event of any size.
sub whole ($self, $event) {
    $self->damaged($event->{offset}, 'an event has an impossible length') if $event->{length} < HEADER;
    my @starts = map { $_ * WINDOW } 0 .. ($event->{length} - 1) / WINDOW;
    return join '', map { $self->bytes($event->{offset} + $_, min WINDOW, $event->{length} - $_) } @starts;
}

sub checksum_matches ($self, $event) {
    my ($offset, $crc) = ($event->{offset}, 0);
    my $end = $offset + $event->{length} - 4;
    while ($offset < $end) {
        my $length = min WINDOW, $end - $offset;
        $crc = crc32($self->bytes($offset, $length), $crc);
        $offset += $length;
    }
    return pack('V', $crc) eq $self->bytes($end, 4);
}

# The format description that opens the file; nothing if the server died before it had written one.
sub first_event ($self) {
    return if $self->{size} < length MAGIC;
    my $magic = $self->bytes(0, length MAGIC);
    $self->_encrypted                                if $magic eq "\xfdbin";
    $self->damaged(0, 'it is not a binary log file') if $magic ne MAGIC;

    my $event = $self->event_at(length MAGIC) // return;
    $self->damaged(4, 'it has no format description') if $event->{type} != FORMAT || $event->{length} < 80;
    return                                            if !$self->is_whole($event);
    my $following = $self->event_at($event->{offset} + $event->{length});
    $self->_encrypted if $following && $following->{type} == ENCRYPTION;
    return $event;
}

sub damaged ($self, $offset, $why) { return fail(corrupt => "$self->{path} is damaged at byte $offset: $why") }

sub _encrypted ($self) { return fail(unreadable => "$self->{path} is encrypted and cannot be read from disk") }

1;
