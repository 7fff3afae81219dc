package Regent::Service::Troubles;

use v5.26;
use warnings;
use experimental 'signatures';

# Alerts on what a round has seen: a server that is unwell, readiness that is lost, and a guarantee that has gone.

use List::Util 'first';
use Regent::Decide::Readiness qw(guarantees hazard_text hazards);
use Regent::Decide::Status 'rehearse';
use Regent::Decide::Topology 'is_up';
use Regent::Util::Async 'now';

use Class::Tiny 'cluster', { suspected => sub { {} }, held => sub { {} } };

use constant EVERY_SECONDS => 2.5;

sub review ($self, $snapshot, $primary) {
    my $cluster = $self->cluster;
    for my $row ($snapshot->{servers}->@*) {
        my $trouble = _trouble_of($row, $primary);
        $cluster->alert("server $row->{id}" => $trouble ? "$row->{id} $trouble" : undef);
    }
    return if now < ($self->{rehearsed_at} // -EVERY_SECONDS) + EVERY_SECONDS;
    $self->{rehearsed_at} = now;
    my %plans   = rehearse($snapshot, $primary);
    my $blocker = first { $_->{code} ne 'paused' } $plans{crash}{refusals}->@*;
    $cluster->alert(blocked => $blocker && "a failover would be refused now: $blocker->{text}");

    my %troubles =
        map { ("$_->{code} $_->{server}" => 'not ready: ' . hazard_text($_)) } hazards($snapshot, $primary, \%plans);
    return $self->_tell_lasting(%troubles, $self->_lost_guarantees($snapshot, $primary, \%plans));
}

sub _trouble_of ($row, $primary) {
    return 'cannot be reached'                                  if !is_up($row);
    return $row->{read_only} && 'is the primary, but read-only' if $row == $primary;
    my $channel = $row->{channel} // return;
    return 'does not apply what it receives' if $channel->{applier} ne 'running';
    return $channel->{receiver} ne 'running' && 'does not receive from its source';
}

# A pause disarms the guard on purpose.
sub _lost_guarantees ($self, $snapshot, $primary, $plans) {
    my $holding = guarantees($snapshot, $primary, $plans);
    my $held    = $self->held({ $self->held->%*, %$holding });
    delete $held->{guard} if $self->cluster->memory->is_paused;
    return map { ("guarantee $_" => "it is no longer true of $primary->{id} that $held->{$_}. See 'regent check'") }
        grep { !$holding->{$_} } keys %$held;
}

# What is gone by the next look was being put right.
sub _tell_lasting ($self, %troubles) {
    $self->cluster->alert($_ => $troubles{$_}) for sort keys $self->suspected->%*;
    return $self->suspected(\%troubles);
}

1;
