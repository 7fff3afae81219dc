package Regent::Service::SemiSync;

use v5.26;
use warnings;
use experimental 'signatures';

# Keeps semi-sync as `semisync` and `semisync_degrade` ask, beside a primary that answers.

use Regent::Decide::Readiness     qw(hazard_text semisync_hazard);
use Regent::Decide::SemiSync      qw(ackers_lacking is_stalled);
use Regent::Decide::SemiSyncSetup qw(setup_due strict_semisync);
use Regent::Util::Async           qw(background now);

use Class::Tiny qw(watcher);

# A replica that never becomes an acker is not connected anew each round.
use constant { RETRY_SECONDS => 0.5, LONGEST_RETRY => 300 };

sub cluster ($self) { return $self->watcher->cluster }

sub keep ($self, $snapshot, $primary) {
    my ($memory, $acks) = ($self->cluster->memory, $snapshot->{settings}{semisync});
    $memory->set(owed => strict_semisync($acks)) if $acks && $memory->data->{owed};
    my $is_overdue = $self->_is_overdue($snapshot, $primary);
    my $kind       = $is_overdue ? 'degrade' : setup_due($snapshot, $primary) ? 'semisync' : undef;
    return delete $self->@{qw(tries error)} if !$kind;

    my $tries = $self->{tries}{$kind} //= { pause => RETRY_SECONDS, next_at => 0 };
    return if now < $tries->{next_at} || $self->watcher->manager->operation;
    $tries->{next_at} = now + $tries->{pause};
    $tries->{pause} *= 2 if $kind eq 'semisync' && $tries->{pause} < LONGEST_RETRY;
    return $self->_start($kind, $primary);
}

sub tell_trouble ($self, $snapshot, $primary) {
    my ($hazard)   = semisync_hazard($snapshot, $primary);
    my $is_planned = $snapshot->{memory}{owed} && grep { $_->{drained} } $snapshot->{servers}->@*;
    my @troubles   = grep { defined } $hazard && !$is_planned ? hazard_text($hazard) : (), $self->{error};
    return $self->cluster->alert(semisync => join '. ', @troubles);
}

sub _is_overdue ($self, $snapshot, $primary) {
    my $patience = $snapshot->{settings}{semisync_degrade};
    my $is_short =
        $patience ne 'off' && is_stalled($primary) && ackers_lacking($snapshot, $primary, $primary->{semisync});
    $self->{short_since} = { $is_short ? ($primary->{id} => $self->{short_since}{ $primary->{id} } // now) : () };
    return $is_short && now >= $self->{short_since}{ $primary->{id} } + $patience;
}

sub _start ($self, $kind, $primary) {
    my $manager = $self->watcher->manager;
    my $note    = sub ($record) {
        $self->{error} = $record->{error} && "the last attempt to change it failed: $record->{error}";
        $self->watcher->wake if !$record->{error};
    };
    return background(
        $manager->perform($manager->create($kind => primary => $primary->{id}))->on_done($note)->else_done);
}

1;
