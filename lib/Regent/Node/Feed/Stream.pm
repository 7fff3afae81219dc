package Regent::Node::Feed::Stream;

use v5.26;
use warnings;
use experimental 'signatures';

# Turns extracts into the packets that a replica expects from its source, starting at the position that it
# asked for. It holds at most one piece of input, however large an event is.
#
# A replica accepts any jump that its source announces, and applies a repeated transaction twice. So this is
# where it is checked that the events start exactly at the replica's position and leave nothing out.

use List::Util 'min';
use Regent::Node::Binlog::Event qw(HEADER ROTATE FORMAT MARIA_GTID);
use Regent::Node::Binlog::Event qw(has_checksums neutral_format rotate_event rotate_target starts_transaction);
use Regent::Position::File      qw(compare_positions position position_text reaches);
use Regent::Util::Error 'fail';

use constant LONGEST_PACKET => 0xffffff;

# %args: wanted (a position), sequence (of the next packet), server_id, applied (MariaDB's gtid_slave_pos),
# domains (the lists `only` and `but` of its channel).
sub new ($class, %args) {
    my %applied = map { /\A(\d+)-(\d+)-(\d+)\z/ ? ($1 => [$2, $3]) : () } split /,/, $args{applied} // '';
    return bless { %args, applied => \%applied, input => '', remaining => 0, checksums => 1 }, $class;
}

# The end of the last event that was sent, if any.
sub sent_to ($self) { return $self->{sent_to} }

sub packets_for ($self, $piece) {
    my $input = $self->{input} . $piece;
    my ($offset, $size) = (0, length $input);
    $self->{output} = '';
    while ($offset < $size) {
        if ($self->{remaining}) {
            my $length = min $self->{remaining}, $size - $offset;
            $self->_put(substr $input, $offset, $length) if $self->{sending};
            $self->{remaining} -= $length;
            $offset += $length;
            next;
        }
        last if $size - $offset < HEADER;
        my ($type, $length, $end) = unpack 'x4 C x4 V V', substr $input, $offset, HEADER;
        fail(corrupt => 'the extract is damaged') if $length < HEADER;
        if ($type == FORMAT || $type == ROTATE || starts_transaction($type)) {
            last if $size - $offset < $length;
            my $event = substr $input, $offset, $length;
            if    ($type == FORMAT) { $self->{format} = $event;          $offset += $length; next }
            elsif ($type == ROTATE) { $self->_follow_link($event, $end); $offset += $length; next }
            $self->_begin_transaction($type, $event, $end - $length);
        }
        $self->_begin_event($length, $end);
    }
    $self->{input} = substr $input, $offset;
    return delete $self->{output};
}

# What a source sends after it has restarted in mid-transaction, here at $position.
sub packets_for_restart ($self, $position, $format) {
    $self->{output} = '';
    $self->_announce($position, neutral_format($format, $position->{pos}));
    return delete $self->{output};
}

sub finish ($self, $expected) {
    fail(corrupt => 'the extract is truncated')
        if $self->{remaining} || length $self->{input} || compare_positions($self->{at}, $expected);
    return;
}

sub _follow_link ($self, $event, $stood_at) {
    my ($target, $at) = (rotate_target($event), $self->{at});
    my $joins =
         !$at       ? !$stood_at && reaches($self->{wanted}, $target)
        : $stood_at ? $stood_at == $at->{pos}
        :             !compare_positions($target, $at);
    $self->_gap($target) if !$joins;
    $self->{at} = $target;
    return;
}

sub _begin_transaction ($self, $type, $event, $start) {
    my $at = $self->{at};
    $self->_gap(position($at ? $at->{file} : '?', $start)) if !$at || $at->{pos} != $start;
    $self->{before_wanted} = !reaches($at, $self->{wanted});
    $self->{sending}       = !$self->{before_wanted}
        && !($type == MARIA_GTID && ($self->_is_filtered($event) || $self->_is_applied($event)));
    return if !$self->{sending} || !compare_positions($at, $self->{sent_to});

    return $self->_announce($at, $self->{format});
}

# MariaDB's receiver dies on a Rotate that no format description follows.
sub _announce ($self, $position, $format) {
    for my $announcement (rotate_event($position, $self->{server_id}, $self->{checksums}), $format) {
        $self->_start_payload(length $announcement);
        $self->_put($announcement);
    }
    $self->{checksums} = has_checksums($format);
    return;
}

# A channel that goes by position cannot filter domains itself.
sub _is_filtered ($self, $event) {
    my $domain = unpack 'x27 V', $event;
    my ($only, $but) = ($self->{domains} // {})->@{qw(only but)};
    return length $only && $only !~ /\b$domain\b/ || length $but && $but =~ /\b$domain\b/;
}

# Just after a reconnect by GTID, a replica's file position lies before what it has. MySQL skips the repeats
# itself; MariaDB would apply them again.
sub _is_applied ($self, $event) {
    my ($server_id, $sequence, $domain) = unpack 'x5 V x10 Q< V', $event;
    my $applied = $self->{applied}{$domain};
    return 0 if !$applied || $sequence > $applied->[1];
    return 1 if $server_id == $applied->[0];
    return fail(gap => "cannot tell whether the replica has already applied $domain-$server_id-$sequence");
}

sub _begin_event ($self, $length, $end) {
    my $at = $self->{at} // fail(corrupt => 'the extract is damaged');
    $at = $self->{at} = { file => $at->{file}, pos => $end || $at->{pos} + $length };
    $self->{remaining} = $length;
    fail(gap => position_text($self->{wanted}) . ' is inside a transaction')
        if $self->{before_wanted} && !reaches($self->{wanted}, $at);
    return if !$self->{sending};
    $self->{sent_to} = $at;
    return $self->_start_payload($length);
}

sub _start_payload ($self, $length) {
    $self->{unframed} = 1 + $length;
    $self->_open_packet;
    return $self->_put("\0");
}

# A full packet is always followed by another, if need be an empty one.
sub _open_packet ($self) {
    my $length = $self->{room} = min $self->{unframed}, LONGEST_PACKET;
    $self->{unframed} -= $length;
    $self->{continued} = $length == LONGEST_PACKET;
    $self->{output} .= pack 'V', $length | ($self->{sequence}++ % 256) << 24;
    return;
}

sub _put ($self, $bytes) {
    while (length $bytes) {
        my $part = substr $bytes, 0, $self->{room}, '';
        $self->{output} .= $part;
        $self->{room} -= length $part;
        $self->_open_packet if !$self->{room} && $self->{continued};
    }
    return;
}

sub _gap ($self, $found) {
    return fail(
        gap => sprintf 'the events go on at %s, not at %s',
        position_text($found), position_text($self->{at} // $self->{wanted})
    );
}

1;
