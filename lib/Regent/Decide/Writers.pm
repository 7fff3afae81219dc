package Regent::Decide::Writers;

use v5.26;
use warnings;
use experimental 'signatures';

# Tells a replica that someone has made a primary from one that merely has read_only=0.

use Exporter 'import';

use List::Util 'all';
use Regent::Position 'gtids';

our @EXPORT_OK = qw(was_opened_by_hand has_own_writes writes_own was_primary_meanwhile);

# Since it was last remembered. Without GTIDs the snapshot has looked into the binlog, if the replica is stopped.
sub has_own_writes ($row) {
    my $before = $row->{remembered} // return 0;
    return 1 if $row->{has_written};
    return 0 if ($before->{flavor} // '') ne $row->{flavor};
    return !gtids($row, $row->{gtids})->written_by($row)->minus(gtids($row, $before->{gtids}))->is_empty;
}

# A writable replica that is known to have taken writes.
sub writes_own ($row) {
    return 0 if !$row->{channel}                    || $row->{read_only};
    return ($row->{remembered} // {})->{writes_own} || has_own_writes($row) ? 1 : 0;
}

# It is read-only now, as after a restart, but it has left its source and taken writes since it was last seen.
sub was_primary_meanwhile ($row) {
    my $before = $row->{remembered} // return 0;
    return 0 if $row->{state} ne 'up' || !$row->{read_only}    || $row->{no_master};
    return 0 if !$before->{channel}   || $before->{writes_own} || _is_cut_loose($before);
    return _is_cut_loose($row) && has_own_writes($row);
}

sub _is_cut_loose ($row) { return !$row->{channel} || $row->{channel}{receiver} eq 'stopped' }

# $replicas are the rows of all that have a channel, for when nothing is remembered of this one.
sub was_opened_by_hand ($row, $replicas) {
    return 0 if $row->{state} ne 'up' || $row->{read_only};
    my $before = $row->{remembered} // {};
    return _stands_out($row, $replicas) if !defined $before->{read_only};
    return !!$before->{channel}         if !$row->{channel};
    return 1 if !$row->{no_master} && _is_cut_loose($row) && _is_cut_loose($before) && writes_own($row);

    # It may be writable only because that is how it starts.
    my $has_restarted = $row->{started_at} != $before->{started_at};
    return 1 if $before->{read_only} && !$has_restarted;
    return !$before->{writes_own} && !$row->{no_master} && has_own_writes($row);
}

sub _stands_out ($row, $replicas) {
    return 0 if !$row->{channel} || $row->{no_master};

    # A winner is parked until just after its opening.
    return 1 if $row->{channel}{on_feed} && $row->{channel}{receiver} eq 'stopped';
    my @others    = grep { $_->{id} ne $row->{id} } @$replicas;
    my $only_here = gtids($row, $row->{gtids})->written_by($row)
        ->minus(gtids($row, map { $_->{gtids} } grep { $_->{flavor} eq $row->{flavor} } @others));
    my $is_odd     = @others && all { $_->{read_only} } @others;
    my $is_stopped = $row->{channel}{receiver} eq 'stopped';
    my $has_writes = @others && !$only_here->is_empty;
    return 2 <= grep { $_ } $is_odd, $is_stopped, $has_writes;
}

1;
