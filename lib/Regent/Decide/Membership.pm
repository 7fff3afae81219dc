package Regent::Decide::Membership;

use v5.26;
use warnings;
use experimental 'signatures';

# Whether a server may join the cluster, or leave it.

use Exporter 'import';
use List::Util 'first';
use Regent::Decide::Absence 'plan_absence';
use Regent::Decide::Fitness 'essential_privileges_missing';
use Regent::Decide::Readiness 'grant_remedy';
use Regent::Decide::Topology qw(followers is_deposed is_up known row_of);

our @EXPORT_OK = qw(why_not_add plan_removal);

# $snapshot has the newcomer among its rows. Nothing that may be another cluster's is taken in.
sub why_not_add ($snapshot, $id) {
    my $row = row_of($snapshot, $id);
    return "$id turns Regent away: $row->{error}. Create Regent's account there"    if $row->{state} eq 'error';
    return "$id cannot be reached: $row->{error}. Start it, or correct the address" if !is_up($row);
    my ($missing) = essential_privileges_missing($row);
    return "Regent's account lacks $missing->{privilege} on $id. " . grant_remedy($missing) if $missing;

    my @members = grep { $_ != $row && known($_)->{flavor} } $snapshot->{servers}->@*;
    my $twin    = first { _are_twins($row, known($_)) } @members;
    return "$id has the server_id or server_uuid of $twin->{id}. If it is another server, give it its own" if $twin;
    return "$id is of another family than the cluster: MariaDB and MySQL cannot stand in for each other"
        if !grep { known($_)->{flavor} eq $row->{flavor} } @members;
    return "$id belongs to $row->{clustered}. Regent manages plain replication only" if $row->{clustered};
    return                                                                           if $row->{channel};

    my ($foreign) = $row->{other_channels}->@*;
    return
        "$id replicates from $foreign->{host}, which is not in this cluster. If it is the right server, remove that channel"
        if $foreign;
    return "$id takes writes and is no replica, so it may be another cluster's primary."
        . ' If it is the right server, run there: SET GLOBAL read_only = 1'
        if !$row->{read_only};
    return;
}

sub _are_twins ($one, $other) {
    return $one->{server_id} == $other->{server_id} || $one->{uuid} && $one->{uuid} eq ($other->{uuid} // '');
}

sub plan_removal ($snapshot, $primary, $id, $is_forced) {
    my $row = row_of($snapshot, $id);
    my ($follower) = grep { $_ != $primary } followers($snapshot, $id);
    my @refusals =
        $row == $primary ? _refusal(is_primary => "$id is the primary. Move that first: 'regent switch'")
        : !is_up($primary)
        ? _refusal(primary_down => "the primary $primary->{id} cannot be reached. See 'regent status'")
        : $follower ? _refusal(
        has_replicas => "$follower->{id} replicates from $id. Move it first: 'regent rejoin $follower->{id}'")
        : plan_absence($snapshot, $primary, $id)->{refusals}->@*;
    push @refusals,
        _refusal(
        may_return => "$id is a former primary, and is out of reach. Once it is removed, nothing closes it if it"
            . " comes back writable. If it is gone for good, run 'regent remove $id --force'")
        if !is_up($row) && is_deposed($snapshot, $id) && !$is_forced;
    return {
        server   => $id,
        primary  => $primary->{id},
        refusals => \@refusals,
        warnings => [is_up($row) ? () : _left_as_it_is($id)],
        actions  => [
            is_up($row) && $row->{channel} ? "stop the replication of $id, and remove its channel; its data stays" : (),
            "stop watching $id, and take it out of the config"
        ],
    };
}

sub _refusal ($code, $text) { return { code => $code, text => $text } }

sub _left_as_it_is ($id) {
    return {
        code   => 'not_detached',
        server => $id,
        text   => "$id cannot be reached, so it would replicate again if it came back",
        remedy => 'Stop its replication then.'
    };
}

1;
