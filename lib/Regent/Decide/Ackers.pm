package Regent::Decide::Ackers;

use v5.26;
use warnings;
use experimental 'signatures';

# Which replica may be made to acknowledge, for a primary whose commits wait. One more acker lifts any fence that
# rests on their absence. The gate rules out another manager's; this rules out a person's.

use Exporter 'import';
use List::Util               qw(any all);
use Regent::Decide::Topology qw(followers interim_primaries is_receiving other_writers);
use Regent::Position::File 'reaches';

our @EXPORT_OK = qw(may_be_fenced_by_hand spare_ackers has_applied_all is_acking ready_ackers);

# To stop the ackers is how a promotion by hand begins.
sub may_be_fenced_by_hand ($snapshot, $primary) {
    my $memory = $snapshot->{memory};
    return 1 if other_writers($snapshot, $primary->{id}) || interim_primaries($snapshot, $primary->{id});
    my @stopped =
        grep { $_->{channel}{receiver} eq 'stopped' && !$_->{channel}{receiver_error} && !$_->{channel}{applier_error} }
        grep { $_->{semisync}{acknowledges} && !$_->{drained} } followers($snapshot, $primary->{id});
    return any {
        my $id = $_->{id};
        all { !$memory->{$_}{$id} } qw(behind deposed witnessing unsettled)
    } @stopped;
}

# Best first: ackers that are waiting to try again, then replicas that receive without acknowledging. If there are
# enough ackers, one that has nothing more to receive has lost its acknowledgement, and must give it again.
sub spare_ackers ($snapshot, $primary) {
    my @fit    = grep { $_->{locked} && $_->{channel}{applier} eq 'running' } followers($snapshot, $primary->{id});
    my @acking = grep { is_acking($_) } @fit;
    return grep { has_applied_all($_) } @acking if @acking >= $primary->{semisync}{acks};
    my @waiting = grep { $_->{channel}{receiver} eq 'connecting' && $_->{semisync}{acknowledges} } @fit;
    return grep { !$_->{drained} } (@waiting, grep { is_receiving($_) && !$_->{semisync}{acknowledging} } @fit);
}

sub is_acking ($row) { return is_receiving($row) && $row->{semisync}{acknowledging} }

# How many the primary could wait for from now on. One that is still fetching a backlog would hold every commit up.
sub ready_ackers ($snapshot, $primary) {
    my $lately = ($primary->{remembered} // $primary)->{binlog};
    my $is_late =
        sub ($row) { $lately && reaches($primary->{binlog}, $lately) && !reaches($row->{channel}{received}, $lately) };
    my $unready = grep { is_acking($_) && ($_->{drained} || $is_late->($_)) } followers($snapshot, $primary->{id});
    return $primary->{semisync}{clients} - $unready;
}

sub has_applied_all ($row) {
    my ($executed, $received) = $row->{channel}->@{qw(executed received)};
    return $executed && $received && reaches($executed, $received);
}

1;
