package Regent::Decide::SemiSync;

use v5.26;
use warnings;
use experimental 'signatures';

# What semi-sync guarantees about a primary that is gone.
#
# Each acknowledged commit is in the relay logs of at least k of the m possible ackers. If fewer than k of them
# are unaccounted for, one that Regent froze has it. If fewer than k are still able to acknowledge, the primary
# can complete no further commit. Both need a primary that never gives up waiting, and that was watched until it went.

use Exporter 'import';

use List::Util                  qw(any max);
use Regent::Decide::Containment qw(containment has_gtids holding_of progress_of reaches_mark);
use Regent::Decide::Topology    qw(followers has_restarted is_deposed is_up known source_of);
use Regent::Position::File 'reaches';

our @EXPORT_OK = qw(acknowledgements never_falls_back waits_for_own_acks has_lost_relay_log ackers_lacking is_stalled);

# A timeout of a day or more, in milliseconds, counts as never.
use constant NEVER => 86_400_000;

sub never_falls_back ($semisync) {
    return $semisync->{enabled} && $semisync->{active} && $semisync->{waits_alone} && $semisync->{timeout} >= NEVER;
}

# A read-only replica with the source side on, as from a shared option file: its applier waits for an acker of its own.
sub waits_for_own_acks ($row) {
    my $semisync = $row->{semisync};
    return
           $row->{read_only}
        && $row->{log_updates}
        && $semisync->{active}
        && $semisync->{waits_alone}
        && !$semisync->{clients} ? 1 : 0;
}

# Whether a commit there would wait for ever.
sub is_stalled ($row) {
    return 0 if $row->{read_only} || !never_falls_back($row->{semisync});
    return $row->{awaits_ack}     || $row->{semisync}{clients} < $row->{semisync}{acks};
}

# How many more replicas would have to acknowledge, for the primary to commit with these settings. One that is
# connecting counts, unless commits are waiting for it already.
sub ackers_lacking ($snapshot, $primary, $semisync) {
    return 0 if !$semisync || !$semisync->{enabled};
    my $wanted = is_stalled($primary) ? qr/running/ : qr/running|connecting/;
    my $ackers = grep { $_->{semisync}{acknowledges} && $_->{channel}{receiver} =~ $wanted }
        followers($snapshot, $primary->{id});
    return max 0, $semisync->{acks} - $ackers;
}

sub acknowledgements ($snapshot, $primary) {
    my $semisync = ($primary->{remembered} // {})->{semisync};
    my @possible = grep { $_ != $primary && _may_acknowledge($snapshot, $_, $primary) } $snapshot->{servers}->@*;
    my $in_use   = $semisync ? $semisync->{active} : grep { is_up($_) } @possible;
    return { in_use => 0, ackers => [], doubtful => [] } if !$in_use;

    my $needed    = $semisync ? $semisync->{acks}                                                  : 1;
    my $strangers = $semisync ? $semisync->{strangers} // max(0, $semisync->{clients} - @possible) : 0;
    my @unfrozen  = grep { !is_up($_) || !$_->{locked} } @possible;
    my @doubtful  = (@unfrozen, grep { $_->{locked} && has_lost_relay_log($_, $primary->{id}) } @possible);
    my @required  = grep { !$_->{ignore_fail} } @doubtful;
    my $is_strict = $semisync  && never_falls_back($semisync);
    my $is_proof  = $is_strict && ($snapshot->{watched} // '') eq $primary->{id};
    my $is_short  = $is_strict && !_is_promise_kept($snapshot, $primary);
    my $may_hide  = @doubtful + $strangers >= $needed;
    return {
        in_use              => 1,
        needed              => $needed,
        ackers              => [map { $_->{id} } @possible],
        doubtful            => [map { $_->{id} } @required],
        strangers           => $strangers,
        is_short            => $is_short ? 1 : 0,
        may_hold_alone      => $is_short || $may_hide && (@required || $is_strict && $strangers) ? 1 : 0,
        proves_nothing_lost => $is_proof && !$may_hide                 && !$is_short                       ? 1 : 0,
        fences => $is_proof && $semisync->{wait_point} eq 'AFTER_SYNC' && @unfrozen + $strangers < $needed ? 1 : 0,
    };
}

# Whether a replica may no longer have all that it had received when it was remembered.
sub has_lost_relay_log ($row, $primary_id) {
    my $before = $row->{remembered} // return 0;
    return 1 if has_restarted($row);
    return 0 if source_of($before) ne $primary_id;
    return 1 if source_of($row) ne $primary_id && !has_gtids($row);
    return 0
        if $row->{channel}
        && ($row->{channel}{on_feed}
        || source_of($row) eq $primary_id && reaches(progress_of($row), progress_of($before)));
    my ($now, $then) = map { holding_of($_, $primary_id, placed => 0) } $row, $before;
    return containment($now, $then)->{answer} eq 'no';
}

# When an acker loses its relay log, what the primary had written by then is safe only once a replica has it again.
sub _is_promise_kept ($snapshot, $primary) {
    my $promised = $snapshot->{memory}{promised} // return 1;
    my @others   = grep { $_ != $primary && is_up($_) } $snapshot->{servers}->@*;
    return any { reaches_mark(holding_of($_, $primary->{id}), $promised, known($primary)) } @others;
}

# A server of which nothing is known may be an acker.
sub _may_acknowledge ($snapshot, $row, $primary) {
    return 0 if is_deposed($snapshot, $row->{id});
    return 0 if $snapshot->{memory}{behind}{ $row->{id} } && source_of($row) ne $primary->{id};
    my @views = grep { defined } is_up($row) ? $row : (), $row->{remembered};
    return !@views || any { $_->{semisync}{acknowledges} && source_of($_) eq $primary->{id} } @views;
}

1;
