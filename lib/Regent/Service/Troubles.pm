package Regent::Service::Troubles;

use v5.26;
use warnings;
use experimental 'signatures';

# Alerts on what a round has seen: a server that is unwell, readiness that is lost, and a guarantee that has gone.

use List::Util                qw(any first);
use Regent::Decide::Readiness qw(guarantees hazard_text hazards semisync_hazard);
use Regent::Decide::Status 'rehearse';
use Regent::Decide::Trouble 'outage_of';
use Regent::Util::Async 'now';

use Class::Tiny 'cluster', { suspected => sub { {} }, held => sub { {} } };

use constant EVERY_SECONDS => 2.5;

# `is_calm`: the primary is in no doubt.
sub review ($self, $snapshot, $primary, %options) {
    my $alerts   = $self->cluster->alerts;
    my @rows     = grep { !$_->{drained} } $snapshot->{servers}->@*;
    my %troubles = map  { _about_server($snapshot, $_, $primary) } @rows;
    $alerts->set_all(server => %troubles);
    $alerts->clear_about($_->{id})   for grep { $_->{drained} } $snapshot->{servers}->@*;
    $alerts->clear("holes $_->{id}") for grep { !$snapshot->{memory}{doubted}{ $_->{id} } } @rows;
    $alerts->clear_ended($options{is_calm} && !%troubles && !$snapshot->{memory}{rewinds}->%*);
    $alerts->clear('guard') if !$snapshot->{settings}{self_fence};

    return if now < ($self->{rehearsed_at} // -EVERY_SECONDS) + EVERY_SECONDS;
    $self->{rehearsed_at} = now;
    return $self->_review_readiness($snapshot, $primary);
}

sub _review_readiness ($self, $snapshot, $primary) {
    my $cluster = $self->cluster;
    my %plans   = rehearse($snapshot, $primary);
    my $blocker = first { $_->{code} ne 'paused' } $plans{crash}{refusals}->@*;
    $cluster->alert(blocked => $blocker && "a failover would be refused now: $blocker->{text}");

    my @hazards = grep { !$_->{has_own_alert} } hazards($snapshot, $primary, \%plans);
    my %found   = map  { ("not_ready $_->{code} $_->{server}" => 'not ready: ' . hazard_text($_)) } @hazards;
    my %lasting = $self->_lasting(%found, $self->_lost_guarantees($snapshot, $primary, \%plans));
    $cluster->alert(guarantee => delete $lasting{guarantee});
    return $cluster->alerts->set_all(not_ready => %lasting);
}

sub _about_server ($snapshot, $row, $primary) {
    my $trouble = outage_of($snapshot, $row, $primary) // return;
    return ("server $row->{id}" => "$row->{id} $trouble");
}

# A pause disarms the guard on purpose, and whoever drains a server has been told what its absence costs.
# Semi-sync that is turned off has an alert of its own.
sub _lost_guarantees ($self, $snapshot, $primary, $plans) {
    my $holding = guarantees($snapshot, $primary, $plans);
    my $held    = $self->held({ $self->held->%*, %$holding });
    delete $held->{guard} if $self->cluster->memory->is_paused;
    my $is_told = semisync_hazard($snapshot, $primary) || any { $_->{drained} } $snapshot->{servers}->@*;
    delete @$held{qw(semisync fence)} if $is_told      || !$snapshot->{memory}{strict};
    my @lost = map { $held->{$_} } sort grep { !$holding->{$_} } keys %$held or return;
    return (guarantee => "it is no longer true of $primary->{id} that " . join ', nor that ', @lost);
}

# What is gone by the next look was being put right.
sub _lasting ($self, %troubles) {
    my ($before, $alerts) = ($self->suspected, $self->cluster->alerts);
    $self->suspected(\%troubles);
    return %troubles{ grep { $before->{$_} || $alerts->text_of($_) } keys %troubles };
}

1;
