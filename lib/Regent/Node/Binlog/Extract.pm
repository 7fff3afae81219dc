package Regent::Node::Binlog::Extract;

use v5.26;
use warnings;
use experimental 'signatures';

# Writes a run of whole transactions as a binlog that mysqlbinlog reads, a piece at a time.
#
# Wherever bookkeeping events were left out, a Rotate event links the two sides: its body is where the stream
# goes on, its end position is where the stream stood. The first link, with end position 0, says where the
# extract starts. The feed follows these links and refuses any other jump.

use List::Util 'min';
use Regent::Node::Binlog::Event qw(MAGIC has_checksums neutral_format rotate_event);
use Regent::Node::Binlog::File;
use Regent::Position::File qw(compare_positions reaches);
use Regent::Util::Error    qw(error_kind error_text);

use constant PIECE => 512 * 1024;

# With $only_from, a server id, it keeps only that server's own transactions.
sub new ($class, $transactions, $until = undef, $only_from = undef) {
    my $from = $transactions->reached;
    return bless {
        reader    => $transactions,
        until     => $until,
        only_from => $only_from,
        from      => $from,
        at        => $from,
        count     => 0,
        extents   => []
        },
        $class;
}

# Returns the next bytes and, with the last of them, a summary. What precedes a problem is whole and contiguous.
sub next_piece ($self) {
    my ($piece, $passed) = ('', 0);
    while (length $piece < PIECE) {
        if (my $extent = $self->{extents}[0]) {
            my $length = min $extent->[2], Regent::Node::Binlog::File::WINDOW;
            $piece .= $extent->[0]->bytes($extent->[1], $length);
            $extent->[1] += $length;
            shift $self->{extents}->@* if !($extent->[2] -= $length);
            next;
        }
        my $transaction = $self->_next_transaction // return $self->_finish($piece);
        if ($self->{only_from} && $transaction->{origin} != $self->{only_from}) { ++$passed % 10_000 ? next : last }
        $piece .= $self->_lead_in($transaction->{start}, $transaction->{format});
        @$self{qw(at last extents)} = @$transaction{qw(end end extents)};
        $self->{count}++;
    }
    return ($piece, undef);
}

sub _next_transaction ($self) {
    my $until = $self->{until};
    return if $until && reaches($self->{reader}->reached, $until);
    my $transaction = eval { $self->{reader}->next_transaction };
    if ($@) {
        die $@ if error_kind($@) eq 'bug';
        $self->{problem} = error_text($@);
    }
    return if !$transaction || $until && reaches($transaction->{start}, $until);
    return $transaction;
}

sub _finish ($self, $piece) {
    my $to = $self->{reader}->reached;
    $to = $self->{until} if $self->{until} && reaches($to, $self->{until}) && reaches($self->{until}, $self->{at});
    delete $self->{problem} if $self->{until} && reaches($to, $self->{until});
    my $format = $self->{format} // $self->{reader}->description;
    $piece .= $self->_lead_in($to, $format) if $format;
    return ($piece, { $self->%{qw(from last problem)}, to => $to, transactions => $self->{count} });
}

sub _lead_in ($self, $position, $format) {
    my $bytes = '';
    if ($format ne ($self->{format} // '')) {
        my $is_first = !$self->{format};
        $self->{format} = $format;
        $bytes          = neutral_format($format);
        $bytes          = MAGIC . $bytes . $self->_link($self->{from}, 0) if $is_first;
    }
    return compare_positions($position, $self->{at}) ? $bytes . $self->_link($position, $self->{at}{pos}) : $bytes;
}

sub _link ($self, $target, $stood_at) {
    return rotate_event($target, unpack('x5 V', $self->{format}), has_checksums($self->{format}), $stood_at);
}

1;
