package Regent::Operation::Part::Retirement;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Makes the old primary of a switch a replica of the winner.

use parent 'Regent::Operation::Part';

use List::Util 'first';
use Regent::Decide::Recovery qw(has_old_gone_on is_unopened);
use Regent::Decide::Topology qw(is_up row_of);
use Regent::Observe::Account 'working_password';
use Regent::Operation::Part::Follower 'points_at';
use Regent::Operation::Part::Replica;
use Regent::Position::File qw(compare_positions reaches);
use Regent::Util::Async    qw(background failure_of poll settle_all);
use Regent::Util::Error 'fail';

sub is_ring ($self) {
    return $self->_was_replicating && $self->record->{old_channel}{source} eq $self->record->{winner};
}

# The channel that skip_reset_slave leaves on a primary makes no ring, and its position may be long gone.
sub _was_replicating ($self) {
    my $channel = $self->record->{old_channel} // return 0;
    return $channel->{applier} ne 'stopped' || !!$channel->{applier_error};
}

async sub _is_attached ($self) {
    my $leftover = $self->record->{old_channel};
    my $channel  = (first { points_at($_, $self->winner->config) } (await $self->old->channels)->@*) // return 0;
    return
           !$leftover
        || !points_at($leftover, $self->winner->config)
        || compare_positions($channel->{executed}, $leftover->{executed});
}

# A binlog may rotate with no transaction written, so a moved position is looked into.
async sub confirm_end ($self) {
    my ($record, $old) = ($self->record, $self->old);
    my $position = (await $old->progress)->{binlog};
    return if !compare_positions($position, $record->{end});
    $self->{has_moved} = 1;
    my $later = await $old->transactions_after($record->{end});
    fail(diverged => "a privileged account wrote to $record->{primary} after the block, at $later->[0]") if @$later;
    $record->{end} = $position if !$record->{position};
    return;
}

# After a long step, or after the manager was away. While the winner is unopened, the switch can still be undone.
async sub confirm_block ($self) {
    my $record   = $self->record;
    my $snapshot = await $self->gate->look(0);
    return if !is_unopened($record, $snapshot);
    my $error = (await failure_of($self->_confirm_unwritten($snapshot))) // return;
    $self->operation->leave_promoting;
    die $error;
}

async sub _confirm_unwritten ($self, $snapshot) {
    my $id = $self->record->{primary};
    fail(diverged => "$id was opened again") if has_old_gone_on($self->record, $snapshot);
    return await $self->confirm_end          if is_up(row_of($snapshot, $id));
    my $later = $self->cluster->node($id)->is_ready && await $self->operation->rescue->count_later;
    return $later && fail(diverged => "$id took writes again before it went down");
}

# Without GTIDs, a replica must stop receiving before the old primary's binlog grows again as a replica's.
sub stop_at_end ($self, $id) {
    my $replica = $self->operation->replicas->get($id);
    return Future->done if $replica->saved->{by_gtid} && $self->record->{winner_logs_updates};
    return ($self->{stops}{$id} //= background($self->_stop_at_end($replica)))->without_cancel;
}

async sub _stop_at_end ($self, $replica) {
    my ($record, $operation) = ($self->record, $self->operation);
    my $channel;
    my $is_moot = sub { $operation->replicas->is_undoing || $channel->{source_id} != $record->{source_id} };
    my $has_all = async sub {
        $channel = await $replica->channel;
        return $is_moot->() || $channel->{receiver} eq 'stopped' || reaches($channel->{received}, $record->{end});
    };
    await poll($replica->server->config->{repoint_timeout} / 2, $has_all);
    return if $is_moot->();
    await $replica->freeze($channel);
    return $replica->expect($record->{end}) if !compare_positions($channel->{received}, $record->{end});

    # It will have to be fed from the old primary's binlog.
    my ($no_ssh) = await settle_all(map { $self->cluster->node($_)->start } $record->{primary}, $replica->id);
    return $record->{host}{binlog} = !$no_ssh;
}

# Starts once.
sub retire ($self) {
    return ($self->{retiring} //= background($self->operation->replicas->allow_for_lost_winner($self->_make_replica)))
        ->without_cancel;
}

# Resolves when no statement of the retirement is left to run.
sub abandon ($self) {
    $self->{replica}->abandoned(1) if $self->{replica};
    return $self->{retiring} ? failure_of($self->{retiring}) : Future->done;
}

async sub _make_replica ($self) {
    my ($record, $old, $policy) = ($self->record, $self->old, $self->policy);
    my $operation   = $self->operation;
    my $model       = $record->{channels}{ $record->{winner} };
    my $saved       = $record->{old_channel} // Regent::Operation::Part::Replica::modelled_on($model);
    my $is_attached = await $self->_is_attached;
    my $replica     = $self->{replica} =
        Regent::Operation::Part::Replica->new(gate => $self->gate, id => $old->id, saved => $saved);

    # Sessions that wait for the write lock would write as soon as it is released.
    await $old->end_clients(only_waiting => !$policy->{ends_idle_clients});
    await $old->release_write_lock;
    await $self->confirm_end;
    return if $record->{detach_old} && !$self->_was_replicating;

    await $old->set_semisync({ enabled => 0 }) if $policy->{moves_semisync};
    await settle_all(map { $self->stop_at_end($_) } $operation->replicas->others);
    await $old->let_applier_write;
    fail(cancelled => 'the switch is being undone') if $operation->replicas->is_undoing;
    return await $replica->start($saved->{source})  if $record->{detach_old};
    return await $replica->start($record->{winner}) if $is_attached || $self->is_ring;

    fail(diverged => 'it has replicated and been detached since, so without GTIDs its place is not known')
        if !$model->{by_gtid}
        && $self->{has_moved}
        && (await $old->transactions_after($record->{end}, replicated => 1))->@*;
    await $old->become_acker if $policy->{moves_semisync} && $record->{semisyncs}{ $record->{winner} }{acknowledges};
    await $self->gate->adopt_own_gtids($old->id);
    return await $replica->attach(
        $record->{winner}, { source_has_all => 1 },
        by_gtid        => $model->{by_gtid},
        position       => $record->{position},
        password       => $operation->password,
        other_password => sub { working_password($self->cluster, $operation->snapshot) },
    );
}

1;
