package Regent::Operation::Undrain;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Puts a drained server back into service, once it is as it was and has caught up.
# The record starts with: server, and force, which only ends the drain.

use parent 'Regent::Operation';

use Regent::Decide::Ackers 'is_acking';
use Regent::Decide::Topology qw(find_primary is_deposed is_receiving is_up no_primary_text row_of source_of);
use Regent::Operation::Part::Owed 'restore_semisync';
use Regent::Operation::Part::Reconnection 'enlist';
use Regent::Position::File qw(position_text reaches);
use Regent::Util::Async    qw(delay now);
use Regent::Util::Error 'fail';

# It has caught up when it reaches, within this time, the place at which its source stood.
use constant { LEVEL_SECONDS => 1, POLL_SECONDS => 0.05 };

sub kind          ($self) { return 'undrain' }
sub steps         ($self) { return qw(lock restore catch_up release) }
sub moves_primary ($self) { return 0 }
sub drained       ($self) { return $self->server($self->record->{server}) }

async sub plan ($self) {
    my ($record, $id) = ($self->record, $self->record->{server});
    $self->{drain} = $self->memory->drain_of($id) // fail(refused => "$id is not drained. See 'regent status'");
    my %plan = (server => $id, primary => $record->{primary} = $self->memory->data->{primary}, refusals => []);
    return { %plan, actions => ["put $id back into service, as it is"] } if $record->{force};

    my $snapshot = await $self->cluster->snapshot(patience => 3);
    my ($primary, $why) = find_primary($snapshot);
    fail(refused => no_primary_text($why)) if !$primary;
    my $row = $self->{row} = row_of($snapshot, $id);
    fail(refused => "$_->{id} cannot be reached: $_->{error}. Start it, or run 'regent undrain $id --force'")
        for grep { !is_up($_) } $row, $primary;
    my $needs_rejoin = !_is_attached($snapshot, $row);
    return {
        %plan,
        primary      => $record->{primary} = $primary->{id},
        needs_rejoin => $needs_rejoin ? 1 : 0,
        actions      => [
            $needs_rejoin ? "attach $id to $primary->{id}" : (),
            "wait until $id has caught up, and put it back into service"
        ],
    };
}

sub _is_attached ($snapshot, $row) {
    return 0 if is_deposed($snapshot, $row->{id}) || $snapshot->{memory}{behind}{ $row->{id} };
    return is_receiving($row) && $row->{channel}{applier} eq 'running';
}

async sub step_lock ($self) {
    my ($id, $plan) = ($self->record->{server}, await $self->plan);
    fail(refused => "$id does not replicate. Run 'regent rejoin $id'") if $plan->{needs_rejoin};
    await $self->save;
    return (undef, $self->record->{force} ? 'release' : 'restore');
}

async sub step_restore ($self) {
    my ($row, $drain, $server) = (@$self{qw(row drain)}, $self->drained);
    await $server->forbid_writes                  if $drain->{was_read_only}   && !$row->{read_only};
    await $server->set_semisync({ enabled => 0 }) if $row->{semisync}{enabled} && !$row->{semisync}{clients};
    await enlist($self->gate, $row) if $drain->{was_acker} && !is_acking($row) && $row->{semisync}{can_acknowledge};
    return;
}

async sub step_catch_up ($self) {
    my ($id, $source) = ($self->record->{server}, $self->server(source_of($self->{row})));
    $self->tell_wait("$id to catch up");
    my $began;
    while (!$began || now > $began + LEVEL_SECONDS) {
        $began = now;
        my $progress = await $self->bounded(10, $source->progress, $source->id . ' did not answer');
        await $self->_await_position($progress->{binlog});
    }
    return "$id has caught up";
}

async sub _await_position ($self, $goal) {
    my ($server, $patience) = ($self->drained, $self->drained->config->{catch_up_timeout});
    my ($id, $last, $moved_at) = ($server->id, '', now);
    while (1) {
        my $channel = await $self->bounded(10, $server->channel($self->{row}{channel}{name}), "$id did not answer");
        my $error   = $channel->{applier} eq 'stopped' ? $channel->{applier_error} : $channel->{receiver} eq 'stopped'
            && $channel->{receiver_error};
        fail(replication => "$id has stopped with error $error->{code}: $error->{text}") if $error;
        last if reaches($channel->{ $channel->{delay} ? 'received' : 'executed' }, $goal);
        last if reaches($channel->{received}, $goal) && await $server->applier_is_idle($channel);

        my $place = position_text($channel->{executed});
        ($last, $moved_at) = ($place, now) if $place ne $last;
        fail(timeout => "$id has applied nothing for $patience s") if now > $moved_at + $patience;
        await $self->bounded(1, delay(POLL_SECONDS), 'waiting');
    }
    return;
}

async sub step_release ($self) {
    my ($id, $primary) = $self->record->@{qw(server primary)};
    await $self->confirm_charge;
    $self->enter('open');
    await $self->save;
    $self->memory->mark(drained => $id, undef);
    $self->traffic->give_reads_to($id) if $self->{row} && !$self->{row}{channel}{delay};
    await restore_semisync($self->cluster, $primary, await $self->server($primary)->semisync_clients)
        if $self->{row} && $self->memory->data->{owed} && !$self->memory->data->{drained}->%*;
    return "$id is in service again";
}

sub undo ($self, $error) { return Future->done($self->can_be_undone ? 'undone' : 'attention') }

1;
