package Regent::Node::Binlog::Transactions;

use v5.26;
use warnings;
use experimental 'signatures';

# Groups events into whole transactions, and proves that none is missing.
#
# The proof: `reached` is the source position up to which every byte is accounted for. It moves only over an
# event that starts exactly there, so a transaction that starts anywhere later is a gap. A transaction is
# returned as extents (file, offset, length), never as bytes: its size costs no memory.

use List::Util 'min';
use Regent::Node::Binlog::Event qw(HEADER QUERY FORMAT TABLE_MAP INCIDENT MARIA_GTID);
use Regent::Node::Binlog::Event qw(has_checksums is_bookkeeping starts_transaction);
use Regent::Position::File      qw(compare_positions next_file position position_text reaches);
use Regent::Util::Error 'fail';

use constant COMPRESSED_QUERY => 165;

my %COMMITS = map { $_ => 1 } 16, 38, 40;    # Xid, XA_prepare, Transaction_payload

# With allow_gaps it only groups: for a replica's own relay log, which skips what the replica already has.
sub new ($class, $events, $from, %options) {
    return bless { %options, events => $events, reached => $from }, $class;
}

sub reached      ($self) { return $self->{reached} }
sub description  ($self) { return $self->{events}->description }
sub has_fragment ($self) { return !!$self->{open} }

sub next_transaction ($self) {
    while (my $event = $self->{events}->next_event) {
        my $type = $event->{type};
        if (is_bookkeeping($type))     { $self->_pass($event);  next }
        if (starts_transaction($type)) { $self->_begin($event); next }

        my $open = $self->{open};
        if (!$open) { $self->_stray($event); next }
        $self->_extend($open, $event);
        next if !($COMMITS{$type} || ($type == QUERY || $type == COMPRESSED_QUERY) && _query_ends($open, $event));

        delete $self->{open};
        $open->{end} = position($event->{log}, $event->{end} || $open->{next});
        next                        if reaches($self->{reached}, $open->{end});
        $self->_gap($open->{start}) if compare_positions($open->{start}, $self->{reached}) && !$self->{allow_gaps};
        $self->{reached} = $open->{end};

        return $open;
    }
    return;
}

sub _pass ($self, $event) {
    $self->_note_position($event->{target} // position($event->{log}, $event->{end}));
    $self->_note_position(position($event->{log}, $event->{end})) if $event->{target};
    return                                                        if !$event->{end};
    my ($reached, $start) = ($self->{reached}, $event->{start} // $event->{end} - $event->{length});
    my $same_file  = $event->{log} eq $reached->{file};
    my $opens_next = $event->{type} == FORMAT && $start == 4 && $event->{log} eq next_file($reached->{file});

    # A transaction never spans two binlogs: an open one was cut off by a crash of the source.
    delete $self->{open}            if $opens_next;
    $self->_gap($self->{mentioned}) if $opens_next && !$self->{allow_gaps} && !reaches($reached, $self->{mentioned});
    $self->{reached} = position($event->{log}, $event->{end})
        if $opens_next || $same_file && $start == $reached->{pos} && $event->{end} > $start;
    return;
}

# The furthest place that the log mentions in the current binlog: the reader may not leave the file before it.
sub _note_position ($self, $position) {
    $self->{mentioned} = $position
        if $position->{file} eq $self->{reached}{file} && reaches($position, $self->{mentioned});
    return;
}

# After a reconnect the source may send a transaction again from its start, so this drops an open one.
sub _begin ($self, $event) {
    my $start = position($event->{log}, $event->{end} - $event->{length});
    $self->_gap($start) if !$self->{allow_gaps} && !reaches($self->{reached}, $start);
    $self->{open} = {
        start   => $start,
        next    => $event->{end},
        origin  => $event->{server_id},
        format  => $self->description,
        extents => [[@$event{qw(file offset length)}]],
        grouped => $event->{type} == MARIA_GTID && !(ord($event->{file}->bytes($event->{offset} + HEADER + 12, 1)) & 1),
    };
    return;
}

sub _extend ($self, $open, $event) {
    fail(gap => "the source logged an incident in $event->{log}: changes are missing from its binlog")
        if $event->{type} == INCIDENT;

    # A MariaDB replica may leave out the Annotate_rows event before a Table_map. MariaDB 11.4 writes no
    # positions inside a transaction.
    my $start = $event->{end} - $event->{length};
    if ($event->{end} && $start != $open->{next} && !$open->{unnumbered}) {
        my $annotation = $event->{type} == TABLE_MAP && $start > $open->{next} && $open->{format} =~ /MariaDB/;
        $self->_gap(position($event->{log}, $start)) if !$annotation || _changes_file($open, $event);
    }
    $open->{unnumbered} ||= !$event->{end};
    $open->{next} = $event->{end} || $open->{next} + $event->{length};

    my $extent = $open->{extents}[-1];
    if ($extent->[0] == $event->{file} && $extent->[1] + $extent->[2] == $event->{offset}) {
        $extent->[2] += $event->{length};
    }
    else { push $open->{extents}->@*, [@$event{qw(file offset length)}] }
    return;
}

# Whole statements can only have been lost where a relay file ended without the replica's closing Rotate.
sub _changes_file ($open, $event) {
    my ($file, $offset, $length) = $open->{extents}[-1]->@*;
    return $file != $event->{file} && $offset + $length == $file->size;
}

sub _query_ends ($open, $event) {
    return !$open->{grouped} if $event->{type} == COMPRESSED_QUERY;
    my ($file, $offset) = @$event{qw(file offset)};
    my ($schema_length, $status_length) = unpack 'x8 C x2 v', $file->bytes($offset + HEADER, 13);
    my $start = $offset + HEADER + 13 + $status_length + $schema_length + 1;
    my $end   = $offset + $event->{length} - (has_checksums($open->{format}) ? 4 : 0);
    $file->damaged($offset, 'a Query event has no text') if $start > $end;

    my $length = min 32, $end - $start;
    my $text   = $file->bytes($start, $length);
    return 1 if $text =~ /\A(?:COMMIT\z|ROLLBACK\z|XA COMMIT |XA ROLLBACK )/;

    # MySQL logs CREATE TABLE ... SELECT as a CREATE that ends in START TRANSACTION, then the rows.
    $open->{grouped} ||= $text =~ /\A(?:BEGIN\z|XA START )/
        || $text =~ /\ACREATE TABLE / && $file->bytes($end - $length, $length) =~ / START TRANSACTION\z/;
    return !$open->{grouped};
}

sub _stray ($self, $event) {
    return if reaches($self->{reached}, position($event->{log}, $event->{end}));
    return fail(
        gap => sprintf 'the event that ends at %s:%d belongs to no transaction that starts at or after %s',
        $event->{log}, $event->{end}, position_text($self->{reached})
    );
}

sub _gap ($self, $found) {
    return fail(
        gap => sprintf 'the log does not continue from %s: the next event starts at %s',
        position_text($self->{reached}), position_text($found)
    );
}

1;
