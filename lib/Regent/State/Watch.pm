package Regent::State::Watch;

use v5.26;
use warnings;
use experimental 'signatures';

# Whether what is remembered of the primary still describes it when it fails. It does if the primary was read just
# before it fell silent, was not heard of afterwards, and has not been left to itself for long since.

use List::Util 'sum0';
use Regent::Decide::Evidence 'still_holds';
use Regent::Node::Process;
use Regent::Util::Async 'now';

use Class::Tiny qw(config memory), { clock => sub { Regent::Node::Process::boot_id() } };

# A round takes a second longer when a server hangs, and a late pulse is noticed after half a second.
use constant { ROUND_SECONDS => 2, MARGIN_SECONDS => 5 };

# $time is when the reading began. A slow replica delays its end, and that of the next one as much again.
sub read_at ($self, $id, $time, $slowed_by = 0) {
    delete @$self{qw(alarm was_dead)};
    $self->note_pause;
    delete $self->{paused_at} if defined $self->{paused_at} && $self->{paused_at} < $time;
    my $round = $self->config->get('ping_interval') + ROUND_SECONDS + 2 * $slowed_by;
    $self->{reading} = $self->_evidence($id, $time + $round);
    return;
}

# From now on, the evidence stands for as long as a diagnosis, and a standby's takeover, can take.
sub missed ($self, $id) {
    $self->note_pause;
    return if $self->{alarm};
    return $self->{alarm} =
        $self->is_valid($self->{reading}, $id) ? $self->_evidence($id, now + $self->_patience) : {};
}

# Nobody can change the settings of a server that is not running.
sub seen_dead ($self, $id) {
    $self->{was_dead} = 1;
    return $self->holds($id) && ($self->{alarm} = $self->_evidence($id, now + $self->_patience));
}

# During a pause, however short, people are expected to be at work on a primary that may be running. Only a reading
# that begins afterwards is free of it.
sub note_pause ($self) {
    return       if !$self->memory->is_paused;
    $self->lapse if $self->{alarm} && !$self->{was_dead};
    return $self->{paused_at} = now;
}

sub seen_silent ($self) { return defined $self->{paused_at} && $self->lapse }

sub heard_of ($self, $id) { return ($self->{was_dead} || !$self->is_valid($self->{reading}, $id)) && $self->lapse }

sub lapse ($self) { return $self->{alarm} = {} }

sub holds ($self, $id) { return $self->is_valid($self->evidence, $id) }

sub evidence ($self) { return $self->{alarm} // $self->{reading} }

# For evidence that an earlier process on this host has stored.
sub inherit ($self, $evidence, $id) {
    return $self->is_valid($evidence, $id) && !$self->holds($id) && ($self->{alarm} = $evidence);
}

sub _patience ($self) {
    return MARGIN_SECONDS + sum0 map { $self->config->get($_) }
        qw(failure_timeout failover_grace lock_timeout ping_interval);
}

sub _evidence ($self, $id, $until) { return { subject => $id, clock => $self->clock, until => $until } }

sub is_valid ($self, $evidence, $id) {
    return still_holds($evidence, { subject => $id, clock => $self->clock, time => now });
}

1;
