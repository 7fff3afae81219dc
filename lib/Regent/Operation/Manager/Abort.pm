package Regent::Operation::Manager::Abort;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Ends an operation at an operator's request: by its own undo if that can run, and otherwise by giving up its journal.

use Regent::Decide::Reopening 'closure_text';
use Regent::Decide::Topology qw(find_primary is_up);
use Regent::Util::Async 'value_within';
use Regent::Util::Error 'fail';

use Class::Tiny 'manager';

use constant { END_SECONDS => 60, WHY => 'aborted by the operator' };

sub cluster ($self) { return $self->manager->cluster }

async sub _operation ($self) {
    my $advice =
        $self->cluster->memory->data->{roll}
        ? q{'regent roll --cancel' ends the roll}
        : q{'regent status' says how things stand};
    return $self->manager->operation // (await $self->manager->unfinished)
        // fail(refused => "no operation is running or unfinished. $advice");
}

async sub plan ($self) {
    my $operation = await $self->_operation;
    my $record    = $operation->record;
    my $what      = "the $record->{kind} $record->{id}, at step " . ($record->{step} // 'lock');
    return {
        operation => $record->{id},
        refusals  => [],
        actions   => [
            $operation->can_be_undone ? "stop and undo $what" : "wait for the end of $what; it can no longer be undone",
            $self->manager->operation
            ? ()
            : 'give it up, with the servers left as they are, if too few of them can be reached',
            _would_begin_again($operation) ? 'pause Regent, which would otherwise begin it again' : (),
        ]
    };
}

sub _would_begin_again ($operation) {
    my $record = $operation->record;
    return $operation->moves_primary && $operation->can_be_undone && !$record->{manual} && !$record->{scheduled};
}

# $id is that of the operation in the plan.
async sub carry_out ($self, $id) {
    my ($manager, $operation) = ($self->manager, await $self->_operation);
    my $record = $operation->record;
    fail(refused => "that operation has ended, and a $record->{kind} has begun. See 'regent status'")
        if $id && $id ne $record->{id};

    $self->_pause("the $record->{kind} $record->{id} was aborted") if _would_begin_again($operation);
    $operation->give_up(WHY);
    my $ending =
          $manager->operation             ? $manager->when_idle
        : $self->cluster->lock->is_wanted ? $manager->perform($operation)->retain->without_cancel
        :                                   Future->done($record);
    await $self->cluster->memory->save;
    (await value_within(END_SECONDS, $ending))
        or fail(refused => "the $record->{kind} has not ended yet; 'regent status' says what it waits for");

    my $is_stuck = ($record->{outcome} // 'interrupted') eq 'interrupted';
    await $self->_drop_journal($operation) if $is_stuck;
    return { operation => $record, given_up => $is_stuck ? 1 : 0, standing => await $self->_standing };
}

sub _pause ($self, $reason) { return $self->cluster->memory->set(paused => { reason => $reason }) }

# The replicas that it may have stopped are put back once Regent is resumed, as after a takeover.
async sub _drop_journal ($self, $operation) {
    my ($store, $memory, $record) = ($self->cluster->store, $self->cluster->memory, $operation->record);
    $memory->set(may_be_open => $record->{winner}) if !$operation->can_be_undone && $record->{winner};
    $self->manager->has_journal(0);
    $self->_pause("the $record->{kind} $record->{id} was given up");
    my %channels = ($record->{channels} // {})->%*;
    delete $channels{ $record->{winner} } if $record->{opened};
    $memory->mark(unsettled => $_, $channels{$_}) for keys %channels;
    @$record{qw(outcome exit error)} = ('failed', 20, 'given up by the operator, with the servers left as they were');
    await $memory->save;
    await $store->put("history-$record->{id}", $record);
    return await $store->remove('journal');
}

async sub _standing ($self) {
    my $snapshot = await $self->cluster->snapshot(patience => 3);
    my ($primary, $why) = find_primary($snapshot);
    my $text =
          !$primary             ? "The primary is not known: $why. 'regent reopen SERVER' opens the one that you name"
        : !is_up($primary)      ? "The primary $primary->{id} cannot be reached. 'regent failover' replaces it"
        : $primary->{read_only} ? closure_text($snapshot, $primary)
        :                         "$primary->{id} is the primary, and takes writes";
    return "$text." . ($self->cluster->memory->is_paused ? q{ Regent is paused; 'regent resume' ends that.} : '');
}

1;
