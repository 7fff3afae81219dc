package Regent::Decide::Roll;

use v5.26;
use warnings;
use experimental 'signatures';

# The order of a roll, and whether the cluster can spare each server in its turn.

use Exporter 'import';
use List::UtilsBy qw(nsort_by uniq_by);
use Regent::Decide::Absence 'plan_drain';
use Regent::Decide::Topology qw(find_primary is_receiving is_up no_primary_text);

our @EXPORT_OK = 'plan_roll';

# %request: force, is_watched, has_command (--run), has_commands ({ id => stop_command and start_command are set }).
sub plan_roll ($snapshot, %request) {
    my ($primary, $why) = find_primary($snapshot);
    return { refusals => [_refusal(no_primary => no_primary_text($why))] } if !$primary;
    my $progress = $snapshot->{memory}{roll}              // { done => [] };
    my $current  = ($progress->{current} // {})->{server} // '';
    my %is_done  = map { $_ => 1 } $progress->{done}->@*;

    # In an upgrade, a candidate must be no newer than any replica, so those that are none come first.
    my @left    = grep { !$is_done{ $_->{id} } } $snapshot->{servers}->@*;
    my @skipped = grep { $_->{drained} && $_->{id} ne $current } @left;
    my @rows =
        nsort_by { $_ == $primary ? 4 : $_->{id} eq $current ? 0 : _may_lead($_) ? 2 + $_->{candidate_master} : 1 }
    grep { !$_->{drained} || $_->{id} eq $current } @left;

    my @refusals = map { _why_not_restart($_, $primary, $current, \%request) } @rows;
    @refusals =
        _refusal(other_way => q{this roll was begun with --run. Give it again, or end the roll: 'regent roll --cancel'})
        if $progress->{has_command} && !$request{has_command};

    # While one server is out, the turns of the others cannot be judged. Each is judged again when it comes.
    my @drains = map { plan_drain($snapshot, $primary, server => $_->{id}, %request{'force'}) } @refusals
        || $current ? () : @rows;
    push @refusals, uniq_by { $_->{code} } map { $_->{refusals}->@* } @drains;
    return {
        primary  => $primary->{id},
        order    => [map { $_->{id} } @rows],
        refusals => \@refusals,
        warnings =>
            [(uniq_by { $_->{code} } map { $_->{warnings}->@* } @drains), $request{is_watched} ? () : _unwatched()],
        actions => [
            map({ "leave $_, which this roll has restarted" } $progress->{done}->@*),
            map({ "leave $_->{id}, which is drained" } @skipped),
            map { ($_ == $primary ? 'switch the primary; then ' : '') . "drain, restart and undrain $_->{id}" } @rows
        ],
    };
}

sub _may_lead ($row) { return !$row->{no_master} && $row->{log_bin} && !($row->{channel} // {})->{delay} }

sub _why_not_restart ($row, $primary, $current, $request) {
    my $id = $row->{id};
    return _refusal(no_command => "nothing says how to restart $id. Set stop_command and start_command, or give --run")
        if !$request->{has_command} && !$request->{has_commands}{$id};
    return _refusal(no_ssh => "the host of $id cannot be reached over SSH. See 'regent check'") if !$row->{helper};
    return if $id eq $current && $row != $primary;
    my $is_well = $row == $primary ? is_up($row) : is_receiving($row) && $row->{channel}{applier} eq 'running';
    return $is_well
        ? ()
        : _refusal(unwell => "$id is down, or does not replicate. Mend it, or leave it out: 'regent drain $id'");
}

sub _refusal ($code, $text) { return { code => $code, text => $text } }

sub _unwatched () {
    return {
        code   => 'unwatched',
        text   => 'no monitor is watching, so a crash during the roll is not failed over',
        remedy => q{Start 'regent monitor' first, or end its pause.}
    };
}

1;
