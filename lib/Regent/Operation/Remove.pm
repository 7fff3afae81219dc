package Regent::Operation::Remove;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Detaches a replica, and only then forgets it: an acker that Regent did not know of would spoil a fence.
# The record starts with: server, hold, and force.

use parent 'Regent::Operation';

use List::Util qw(any first);
use Regent::Decide::Containment 'mark_of';
use Regent::Decide::Membership 'plan_removal';
use Regent::Decide::Topology qw(find_primary followers no_primary_text row_of);
use Regent::Position::File   qw(position_text reaches);
use Regent::Util::Async      qw(poll wall_time);
use Regent::Util::Error 'fail';

# The file is edited last. A monitor that starts before that finds the server drained.
use constant { EDIT_SECONDS => 3600, RECEIVE_SECONDS => 30 };

sub kind          ($self) { return 'remove' }
sub steps         ($self) { return qw(lock drain secure detach dismiss) }
sub moves_primary ($self) { return 0 }

sub _config_after ($self) {
    my ($config, $id) = ($self->cluster->config, $self->record->{server});
    return $config->with_servers(grep { $_->{id} ne $id } $config->servers->@*);
}

async sub plan ($self) {
    my $record = $self->record;
    $self->_config_after;
    my $snapshot = $self->{snapshot} = await $self->cluster->snapshot(patience => 3);
    my ($primary, $why) = find_primary($snapshot);
    fail(refused => no_primary_text($why)) if !$primary;
    $record->{primary} = $primary->{id};
    return plan_removal($snapshot, $primary, @$record{qw(server force)});
}

async sub step_lock ($self) {
    my ($record, $plan) = ($self->record, await $self->plan);
    $self->refuse_if($plan->{refusals});
    @$record{qw(warnings was_drained)} = ($plan->{warnings}, $self->memory->drain_of($record->{server}));
    $record->{channel} = row_of($self->{snapshot}, $record->{server})->{channel};
    await $self->save;
    return;
}

async sub step_drain ($self) {
    await $self->confirm_charge;
    $self->memory->mark(drained => $self->record->@{qw(server hold)});
    await $self->memory->save;
    return await $self->traffic->take_reads_off($self->record->{server});
}

# It may be the only replica that has some acknowledged writes.
async sub step_secure ($self) {
    my ($record, $snapshot) = ($self->record, $self->{snapshot});
    await $self->bounded(10, $self->server($record->{server})->stop_receiver($record->{channel}), 'no answer')
        if $record->{channel};
    my $primary = row_of($snapshot, $record->{primary});
    return if !$primary->{semisync}{active};

    my $progress = await $self->bounded(10, $self->server($primary->{id})->progress, "$primary->{id} did not answer");
    $self->memory->set(promised => mark_of({ %$primary, %$progress }));
    await $self->memory->save;
    return if !$record->{channel};
    my @others      = grep { $_->{id} ne $record->{server} } followers($snapshot, $primary->{id});
    my $is_received = async sub {
        my @readings = map { $self->server($_->{id})->channel($_->{channel}{name})->else_done({}) } @others;
        my @channels = await $self->bounded(15, Future->needs_all(@readings), 'the replicas did not answer');
        $self->check_cancelled;
        return any { reaches($_->{received}, $progress->{binlog}) } @channels;
    };
    await poll(RECEIVE_SECONDS, $is_received)
        or fail(timeout => "no other replica has received all that $record->{server} has");
    return 'another replica has all that it acknowledged';
}

async sub step_detach ($self) {
    my ($record, $server) = ($self->record, $self->cluster->member($self->record->{server}));
    $self->enter('open');
    await $self->save;
    return if !$record->{channel} || !$server;
    my $channel = (first { $_->{name} eq $record->{channel}{name} } (await $server->channels)->@*) // return;
    await $server->stop_replication($channel);
    my $end = (await $server->channel($channel->{name}))->{executed};
    await $self->gate->forget_source($server->id, $channel, { source_has_all => 1 });
    return "$record->{server} no longer replicates; it had applied up to " . position_text($end);
}

sub step_dismiss ($self) {
    my ($id, $cluster) = ($self->record->{server}, $self->cluster);
    $cluster->change_members($self->_config_after);

    # One that was out of reach may go on acknowledging, as a stranger that the last reading has not counted.
    $cluster->watch->lapse if !$self->record->{channel};
    $cluster->alerts->clear_about($id);
    $self->memory->forget_server($id);
    $self->memory->mark(drained => $id, { $self->record->{hold}->%*, until => wall_time + EDIT_SECONDS });
    return Future->done("$id is no longer a member");
}

# Once its channel may be gone, it stays drained. Before that, a monitor starts its receiver again.
sub undo ($self, $error) {
    my ($record, $memory) = ($self->record, $self->memory);
    return Future->done('failed') if !$self->can_be_undone;
    $memory->mark(drained    => @$record{qw(server was_drained)});
    $memory->mark(witnessing => $record->{server}, 1)
        if $record->{channel} && $record->{channel}{receiver} ne 'stopped';
    return Future->done('undone');
}

1;
