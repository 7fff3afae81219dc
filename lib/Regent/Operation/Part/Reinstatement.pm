package Regent::Operation::Part::Reinstatement;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Undoes a switch: the old primary takes writes again, and the replicas follow it as they did.

use parent 'Regent::Operation::Part';

use List::Util 'first';
use Regent::Util::Async qw(background failure_of value_within);
use Regent::Util::Error qw(error_kind error_text);

use constant UNSEAL_SECONDS => 0.5;

async sub reinstate ($self) {
    my ($record, $operation) = ($self->record, $self->operation);
    $operation->replicas->is_undoing(1);

    # Lifting MariaDB's seal ends all new sessions, and a receiver whose login is ended may stop for good. The wait is
    # short, since the old primary may need an acker before it gets that far.
    my $unsealed  = Future->new;
    my $restoring = background($self->_restore_replicas(value_within(UNSEAL_SECONDS, $unsealed)));
    my $error     = await failure_of($self->_reopen_old($unsealed));
    $unsealed->done if !$unsealed->is_ready;
    await $restoring;
    return                                                                if !$error;
    die $error                                                            if error_kind($error) eq 'lock';
    $self->cluster->memory->set(closed => $operation->promotion->closure) if $record->{was_open};
    return $self->note("$record->{primary} could not be reopened: " . error_text($error));
}

sub _may_have_moved_semisync ($self) { return $self->record->{position} && $self->operation->ackers->are_wanted }

async sub _restore_replicas ($self, $unsealed) {
    my $record = $self->record;
    await failure_of($self->winner->set_semisync($record->{semisyncs}{ $record->{winner} }))
        if $self->_may_have_moved_semisync;
    return await $self->operation->replicas->put_back(
        source_alive => $self->old->is_connected,
        position     => $record->{end},
        attached_at  => $record->{position},
        after        => $unsealed
    );
}

async sub _reopen_old ($self, $unsealed) {
    my ($record, $old, $gate) = ($self->record, $self->old, $self->gate);
    my $promotion = $self->operation->promotion;
    my $retiring  = $self->operation->retirement->abandon;
    await failure_of($old->release_write_lock);
    await $retiring;
    await failure_of($old->release_write_lock)    if $old->is_busy;
    await $self->_detach_old                      if $self->_may_have_moved_semisync;
    await $old->unseal($record->{newest_session}) if !$record->{was_sealed} && (await $old->progress)->{sealed};
    $unsealed->done;

    await $gate->open_server($old->id) if $record->{was_open};
    await $old->set_scheduler(1)       if $promotion->moves_scheduler;
    my $ring = $record->{old_channel};
    await $gate->start_replication($old->id, $ring, $ring->{source}) if $ring && $ring->{applier} eq 'running';
    $self->operation->end_outage;
    return await $gate->publish($promotion->change(from => $self->winner->config, to => $old->config));
}

# It may have been attached to the winner as an acker. The winner has written nothing, so it has received nothing.
async sub _detach_old ($self) {
    my ($record, $old) = ($self->record, $self->old);
    my $name    = $record->{channels}{ $record->{winner} }{name};
    my $channel = !$record->{old_channel} && first { $_->{name} eq $name } (await $old->channels)->@*;
    await $self->gate->forget_source($old->id, $channel, { source_has_all => 1 }) if $channel;
    return await $old->set_semisync($record->{semisyncs}{ $record->{primary} });
}

1;
