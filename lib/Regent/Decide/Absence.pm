package Regent::Decide::Absence;

use v5.26;
use warnings;
use experimental 'signatures';

# What it would cost the cluster to do without a server, for a while or for good.

use Exporter 'import';
use List::Util 'max';
use Regent::Decide::Ackers 'is_acking';
use Regent::Decide::Election 'elect';
use Regent::Decide::Status 'rehearse';
use Regent::Decide::Switch   qw(not_replicating plan_switch);
use Regent::Decide::Topology qw(followers is_up row_of);

our @EXPORT_OK = qw(plan_absence plan_drain);

# %request: server, force, and `to` for the switch that must come first if it is the primary.
sub plan_drain ($snapshot, $primary, %request) {
    my $id     = $request{server};
    my $switch = $id eq $primary->{id} ? plan_switch($snapshot, $primary, %request{'to'}, refuses_errant => 1) : {};
    return { %$switch, server => $id } if ($switch->{refusals} // [])->@*;

    my $absence  = plan_absence($snapshot, $primary, $id, $switch->{winner});
    my $is_again = row_of($snapshot, $id)->{drained};
    my @refusals = grep { !$is_again || $_->{code} eq 'too_few_ackers' } $absence->{refusals}->@*;
    return {
        %$switch,
        server   => $id,
        primary  => $primary->{id},
        lacking  => $absence->{lacking},
        refusals =>
            [$request{force} ? () : map { +{ %$_, text => "$_->{text}, or take the risk with --force" } } @refusals],
        warnings => [
            ($switch->{warnings} // [])->@*,
            $absence->{warnings}->@*,
            $request{force} ? map { _taken($_) } @refusals : ()
        ],
        actions => [
            $switch->{winner} ? "switch the primary to $switch->{winner}" : (),
            "neither elect nor repair $id, send it no reads, and raise no alerts about it",
        ],
    };
}

sub _taken ($refusal) {
    my $is_about_ackers = $refusal->{code} eq 'too_few_ackers';
    return {
        code => $refusal->{code},
        text => $is_about_ackers
        ? 'semi-sync will wait for fewer replicas, so the loss of a host could lose writes'
        : 'no replica could replace the primary',
        remedy => 'That lasts until the server is undrained.'
    };
}

# For the primary, $successor is the replica that is to take its place. Gives { refusals, warnings, lacking }, where
# `lacking` is the number of ackers that would be missing. What is lost already is no reason to refuse.
sub plan_absence ($snapshot, $primary, $id, $successor = undef) {
    my $without = _with_drained($snapshot, $id, $successor // ());
    my $lacking = $successor || is_acking(row_of($snapshot, $id)) ? _ackers_lacking($without, $primary) : 0;
    my @refusals;
    push @refusals, _too_few_ackers($id, $primary, $lacking) if $lacking;
    push @refusals, _no_candidate($id)
        if !_candidate($without, $primary->{id}) && _candidate($snapshot, $primary->{id});
    return {
        refusals => \@refusals,
        lacking  => $lacking,
        warnings => [@refusals || $successor ? () : _warnings($without, $primary->{id}, $id)]
    };
}

sub _with_drained ($snapshot, @ids) {
    my %is_leaving = map { $_ => 1 } @ids;
    my @rows       = map { $is_leaving{ $_->{id} } ? { %$_, drained => {} } : $_ } $snapshot->{servers}->@*;
    return { %$snapshot, servers => \@rows };
}

sub _candidate ($snapshot, $primary_id) {
    my $primary = row_of($snapshot, $primary_id);
    return elect($snapshot, $primary, live => 1, excluded => not_replicating($snapshot, $primary))->{winner};
}

sub _ackers_lacking ($snapshot, $primary) {
    return 0 if !is_up($primary) || !$primary->{semisync}{enabled};
    my $left = grep { is_acking($_) && !$_->{drained} } followers($snapshot, $primary->{id});
    return max 0, $primary->{semisync}{acks} - $left;
}

sub _too_few_ackers ($id, $primary, $lacking) {
    my $needed = $primary->{semisync}{acks};
    return {
        code => 'too_few_ackers',
        text =>
            "without $id, ${\ ($needed - $lacking)} of the $needed replicas that must acknowledge each commit would be"
            . ' left, and writes would stop. Bring another replica back first'
    };
}

sub _no_candidate ($id) {
    return {
        code => 'no_candidate',
        text => "without $id, no replica could replace the primary. Bring another one back first"
    };
}

# The refusals that a failover would meet only because that server is down.
sub _warnings ($snapshot, $primary_id, $id) {
    return if !is_up(row_of($snapshot, $id)) || !is_up(row_of($snapshot, $primary_id));
    my @rows = map { $_->{id} eq $id ? _as_down($_) : $_ } $snapshot->{servers}->@*;
    my $down = { %$snapshot, servers => \@rows };
    my %now  = rehearse($snapshot, row_of($snapshot, $primary_id));
    my %then = rehearse($down,     row_of($down,     $primary_id));
    for my $case ([crash => 'crashes'], [host_loss => 'loses its host']) {
        my ($plan, $words) = @$case;
        next if $then{$plan}{refusals}->@* <= $now{$plan}{refusals}->@*;
        return {
            code   => "unprotected_$plan",
            server => $id,
            text   => "if the primary $words while $id is down, Regent cannot prove a failover safe, and asks for you",
            remedy => 'Keep that time short, or add a replica.'
        };
    }
    return;
}

sub _as_down ($row) {
    return {
        $row->%{qw(id section candidate_master no_master ignore_fail site drained rehearsed)},
        state      => 'down',
        error      => 'it is down',
        remembered => $row
    };
}

1;
