package Regent::Decide::SemiSync;

use v5.26;
use warnings;
use experimental 'signatures';

# What semi-sync guarantees about a primary that is gone.
#
# Each acknowledged commit is in the relay logs of at least k of the m possible ackers. If fewer than k of them
# are unaccounted for, one that Regent froze has it. If fewer than k are still able to acknowledge, the primary
# can complete no further commit. Both need a primary that never gives up waiting.

use Exporter 'import';
use List::Util 'max';
use Regent::Decide::Topology qw(has_restarted is_deposed is_up source_of);

our @EXPORT_OK = qw(acknowledgements never_falls_back);

# A timeout of a day or more, in milliseconds, counts as never.
use constant NEVER => 86_400_000;

sub never_falls_back ($semisync) {
    return $semisync->{enabled} && $semisync->{active} && $semisync->{waits_alone} && $semisync->{timeout} >= NEVER;
}

sub acknowledgements ($snapshot, $primary) {
    my $semisync = ($primary->{remembered} // {})->{semisync};
    my @possible = grep { $_ != $primary && _may_acknowledge($snapshot, $_, $primary) } $snapshot->{servers}->@*;
    my $in_use   = $semisync ? $semisync->{active} : grep { is_up($_) } @possible;
    return { in_use => 0, ackers => [], doubtful => [] } if !$in_use;

    my $needed    = $semisync ? $semisync->{acks} : 1;
    my $strangers = $semisync ? max 0, $semisync->{clients} - @possible : 0;
    my @unfrozen  = grep { !is_up($_) || !$_->{locked} } @possible;
    my @doubtful  = (@unfrozen, grep { $_->{locked} && has_restarted($_) } @possible);
    my @required  = grep { !$_->{ignore_fail} } @doubtful;
    my $strict    = $semisync && never_falls_back($semisync);
    return {
        in_use              => 1,
        needed              => $needed,
        ackers              => [map { $_->{id} } @possible],
        doubtful            => [map { $_->{id} } @required],
        may_hold_alone      => @required && @doubtful + $strangers >= $needed ? 1 : 0,
        proves_nothing_lost => $strict   && @doubtful + $strangers < $needed  ? 1 : 0,
        fences => $strict && $semisync->{wait_point} eq 'AFTER_SYNC' && @unfrozen + $strangers < $needed ? 1 : 0,
    };
}

# A server of which nothing is known may be an acker.
sub _may_acknowledge ($snapshot, $row, $primary) {
    return 0
        if is_deposed($snapshot, $row->{id})
        || $snapshot->{memory}{behind}{ $row->{id} } && source_of($row) ne $primary->{id};
    my @views = grep { defined } is_up($row) ? $row : (), $row->{remembered};
    return !@views || grep { $_->{semisync}{acknowledges} && source_of($_) eq $primary->{id} } @views;
}

1;
