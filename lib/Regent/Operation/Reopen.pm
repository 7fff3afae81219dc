package Regent::Operation::Reopen;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Opens the primary again after it restarted read-only, or after an operation left it closed.
# Each step can be repeated from what the cluster's memory holds, so it needs no journal until it is done.

use parent 'Regent::Operation';

use Regent::Decide::Diagnosis 'diagnose_restart';
use Regent::Decide::Return 'why_not_reopen';
use Regent::Decide::Topology qw(find_primary followers is_up row_of);
use Regent::Util::Async 'settle_all';
use Regent::Util::Error 'fail';

sub kind  ($self) { return 'reopen' }
sub steps ($self) { return qw(lock open) }

async sub step_lock ($self) {
    my $id        = $self->record->{primary};
    my $snapshot  = $self->{snapshot} = await $self->cluster->snapshot;
    my ($primary) = find_primary($snapshot);
    fail(refused => "$id is no longer a reachable primary") if !$primary || $primary->{id} ne $id || !is_up($primary);
    my $restart = diagnose_restart($snapshot, $primary, await $self->server($id)->binlog_sizes);
    my $why     = $restart->{fail_over} ? $restart->{reason} : why_not_reopen($snapshot, $primary);
    fail(refused => "$id stays read-only: $why") if $why;
    await $self->take_locks($id);
    return "no replica has more than $id";
}

async sub step_open ($self) {
    my ($id, $cluster, $memory) = ($self->record->{primary}, $self->cluster, $self->memory);
    my $server   = $self->server($id);
    my $closed   = $memory->data->{closed} // { semisync => $memory->server($id)->{semisync} };
    my $semisync = $closed->{semisync};
    $memory->set(closed => $closed);
    await $memory->save;
    await $self->_drop_leftover_channel(row_of($self->{snapshot}, $id));
    await $server->set_semisync($semisync)
        if $semisync && $semisync->{enabled} && row_of($self->{snapshot}, $id)->{semisync}{available};
    await $server->let_applier_write;

    # A replica waits a minute, by default, before it tries again.
    my @waiting = grep { $_->{channel}{receiver} eq 'connecting' && $_->{channel}{applier} eq 'running' }
        followers($self->{snapshot}, $id);
    await settle_all(map { $self->_reconnect($_) } @waiting);

    await $self->gate->open_server($id);
    await $server->set_scheduler(1) if $memory->server($id)->{event_scheduler};
    await $self->gate->publish({
        kind         => 'failover',
        from         => $server->config,
        to           => $server->config,
        number       => $self->record->{number},
        host_answers => 1
    });
    $memory->set(closed => undef);
    await $self->save;
    return "$id takes writes again";
}

async sub step_take_over ($self) { return (undef, '') }

sub undo ($self, $error) { return Future->done('failed') }

# A switch takes the winner's channel away only after opening it. If it crashed in between, it is back in a ring.
async sub _drop_leftover_channel ($self, $row) {
    return if !$row->{channel} || $row->{remembered}{channel};
    return await $self->gate->forget_source($row->{id}, $row->{channel}, { source_has_all => 1 });
}

async sub _reconnect ($self, $row) {
    await $self->server($row->{id})->stop_receiver($row->{channel});
    return await $self->gate->start_receiver($row->{id}, $row->{channel}, $row->{channel}{source});
}

1;
