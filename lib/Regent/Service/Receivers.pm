package Regent::Service::Receivers;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Starts again the receivers that a manager stopped and then could not start, and stops one that must not run.
# Frees an applier that waits for acknowledgements, and finds an acker for a primary that does. Reminds a replica of a
# source that it has forgotten in a power cut.

use List::Util 'first';
use Regent::Act::Gate;
use Regent::Decide::Ackers 'spare_ackers';
use Regent::Decide::Relapse qw(has_failed_to_start relapsed_replicas);
use Regent::Observe::Account 'replication_password';
use Regent::Decide::Topology qw(followers is_deposed is_receiving source_of);
use Regent::Decide::SemiSync qw(never_falls_back waits_for_own_acks);
use Regent::Operation::Part::Reconnection 'enlist';
use Regent::Operation::Part::Replica;
use Regent::Util::Async qw(failure_of now);
use Regent::Util::Error 'error_text';

use Class::Tiny qw(cluster manager), { gate => sub ($self) { Regent::Act::Gate->new(cluster => $self->cluster) } };

use constant RETRY_SECONDS => 3;

async sub put_right ($self, $snapshot, $primary) {
    my $cluster = $self->cluster;
    await $self->_stop_leftover($snapshot, $primary);
    for my $row (grep { $_->{locked} && $_ != $primary && !$_->{drained} } $snapshot->{servers}->@*) {
        last                                        if $self->manager->operation;
        await $self->_free_applier($snapshot, $row) if _hangs_on_acks($row);
        my $work  = $self->_resume($row, $primary) // next;
        my $error = await failure_of($work);
        $cluster->alert("receiver $row->{id}" => $error && "$row->{id} is left stopped: " . error_text($error));
        next if $error;
        $cluster->memory->mark($_ => $row->{id}, undef) for qw(witnessing unsettled);
    }
    return;
}

# Resolves to how many it has put right.
async sub mend_relapses ($self, $snapshot, $primary) {
    my ($cluster, $count) = ($self->cluster, 0);
    return 0 if !$snapshot->{settings}{auto_rejoin} || $self->manager->operation;
    $cluster->memory->mark(behind => $_->{id}, {})
        for grep { has_failed_to_start($_) && !$_->{drained} } followers($snapshot, $primary->{id});
    for my $row (grep { !$_->{drained} } relapsed_replicas($snapshot, $primary)) {
        next if now < ($self->{retry_at}{ $row->{id} } // 0);
        $self->{retry_at}{ $row->{id} } = now + RETRY_SECONDS;
        my $error  = await failure_of($self->_point_again($snapshot, $row));
        my $result = $error ? error_text($error) . ". Run 'regent rejoin $row->{id}'" : 'it has been told again';
        $cluster->alert(
            "relapse $row->{id}" => "$row->{id} forgot in a restart that it follows $primary->{id}; $result");
        $count++;
    }
    return $count;
}

async sub _point_again ($self, $snapshot, $row) {
    my $saved   = $row->{remembered}{channel};
    my $replica = Regent::Operation::Part::Replica->new(gate => $self->gate, id => $row->{id}, saved => $saved);
    my %account =
        $row->{channel} ? () : (password => await replication_password($self->cluster, $snapshot, $saved->{source}));
    await $self->gate->clear_to_receive($row->{id}, $saved->{source});
    await $replica->server->stop_replication($row->{channel}) if $row->{channel};
    return await $replica->attach($saved->{source}, { source_has_all => 1 }, %account, $saved->%{'by_gtid'});
}

async sub find_acker ($self, $snapshot, $primary) {
    my $cluster = $self->cluster;
    my $row     = first { now >= ($self->{retry_at}{ $_->{id} } // 0) } spare_ackers($snapshot, $primary);
    return if !$row || $self->manager->operation;
    $self->{retry_at}{ $row->{id} } = now + RETRY_SECONDS;
    my $error = await failure_of(enlist($self->gate, $row, commits_wait => 1));
    return $cluster->alert(
          "acker $row->{id}" => $error
        ? "$row->{id} is not made an acker of the stalled $primary->{id}: " . error_text($error)
        : "$row->{id} was connected anew, as an acker of the stalled $primary->{id}"
    );
}

sub _hangs_on_acks ($row) {
    return is_receiving($row) && waits_for_own_acks($row) && never_falls_back($row->{semisync});
}

# On a primary this would acknowledge the commits that wait, so the server is read once more just before.
async sub _free_applier ($self, $snapshot, $row) {
    my $server = $self->cluster->server($row->{id});
    return
           if followers($snapshot, $row->{id})
        || is_deposed($snapshot, $row->{id})
        || await $server->is_writable->else_done(1);
    my $error = await failure_of($server->set_semisync({ enabled => 0 }));
    return $error
        || $self->cluster->log->warning("$row->{id} waited for semi-sync ackers of its own; that is turned off there");
}

sub _resume ($self, $row, $primary) {
    my ($memory, $channel) = ($self->cluster->memory->data, $row->{channel});
    my $is_stray = $channel && $channel->{on_feed};
    my $saved    = $memory->{unsettled}{ $row->{id} } // ($is_stray ? ($row->{remembered} // {})->{channel} : undef);

    if ($channel && $saved && $saved->{source} eq $primary->{id}) {
        return $self->_put_back($row, $saved) if source_of($row) eq $primary->{id};

        # It was pointed at a winner that was never opened. A rejoin finds its place on the primary.
        $self->cluster->memory->mark(behind => $row->{id}, { misled => 1 });
    }
    return if !$memory->{witnessing}{ $row->{id} } && !$memory->{unsettled}{ $row->{id} };

    # It was stopped to test the primary, by a manager that died before it had started it again.
    my $is_halted = source_of($row) eq $primary->{id} && $channel->{receiver} eq 'stopped';
    return Future->done if !$is_halted;
    return $self->gate->start_receiver($row->{id}, $channel, $primary->{id}, afresh => { source_has_all => 1 });
}

# It was frozen, parked or on the feed, and out of reach when that operation was undone.
async sub _put_back ($self, $row, $saved) {
    my $replica = Regent::Operation::Part::Replica->new(gate => $self->gate, id => $row->{id}, saved => $saved);

    await $self->gate->clear_to_receive($row->{id}, $saved->{source}) if $saved->{receiver} ne 'stopped';

    # As a winner it may have been made to wait for ackers, and its applier would wait for ever.
    await $replica->server->set_semisync({ enabled => 0 }) if $row->{semisync}{enabled} && !$saved->{was_source};
    await $replica->put_back(source_alive => 1);
    return $self->cluster->log->info("$row->{id} follows $saved->{source} again");
}

# Through its old channel, the primary would take in whatever its deposed source has, and acknowledge its commits.
async sub _stop_leftover ($self, $snapshot, $primary) {
    my ($channel, $source) = ($primary->{channel} // return, source_of($primary));
    return if $channel->{receiver} eq 'stopped' || $self->manager->operation || !is_deposed($snapshot, $source);
    await $self->cluster->server($primary->{id})->stop_receiver($channel, source_hangs => 1);
    return $self->cluster->log->warning("$primary->{id} was receiving from the deposed $source, and has been stopped");
}

1;
