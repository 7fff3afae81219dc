package Regent::Operation::Part::Reconnection;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Makes a replica connect anew. It would otherwise wait a minute, by default, before it tries again, and it becomes
# an acker only when it connects. The mark has the next manager start a receiver that this one has stopped.

use Exporter 'import';
use Regent::Decide::Ackers 'has_applied_all';
use Regent::Decide::Topology qw(is_receiving source_of);
use Regent::Operation::Part::Replica;
use Regent::Position::File 'reaches';
use Regent::Util::Async qw(now poll);
use Regent::Util::Error 'fail';

our @EXPORT_OK = qw(enlist reconnect return_to_gtids);

use constant { DRAIN_SECONDS => 3, RELEASE_SECONDS => 2, ADVANCES => 4 };

# Makes it an acker. It is remembered as one before it can be, or a failover could overlook what it alone has.
async sub enlist ($gate, $row, %options) {
    my ($id, $cluster) = ($row->{id}, $gate->cluster);
    await $gate->clear_to_receive($id, source_of($row));
    my $before = $cluster->memory->server($id) // $cluster->learning->remember($row);
    $cluster->memory->set_server($id, { %$before, semisync => { $before->{semisync}->%*, acknowledges => 1 } });
    await $cluster->memory->save;
    await $cluster->server($id)->become_acker(for_good => $cluster->config->get('semisync'));
    my $has_the_commits =
        $options{commits_wait} && $row->{channel}{by_gtid} && is_receiving($row) && has_applied_all($row);
    return await($has_the_commits ? reconnect_by_position($gate, $row) : reconnect($gate, $row));
}

async sub reconnect ($gate, $row) {
    my ($id, $channel) = @$row{qw(id channel)};
    my $memory = $gate->cluster->memory;
    await $gate->clear_to_receive($id, $channel->{source});
    $memory->mark(witnessing => $id, 1);
    await $memory->save;
    await $gate->cluster->server($id)->stop_receiver($channel);
    await $gate->start_receiver($id, $channel, $channel->{source});
    return $memory->mark(witnessing => $id, undef);
}

# To connect at a position acknowledges all before it. To connect by GTID acknowledges nothing, so commits that the
# replica already has would wait for ever.
async sub reconnect_by_position ($gate, $row) {
    my ($id, $saved) = @$row{qw(id channel)};
    my $memory  = $gate->cluster->memory;
    my $replica = Regent::Operation::Part::Replica->new(gate => $gate, id => $id, saved => $saved, row => $row);
    await $gate->clear_to_receive($id, $saved->{source});
    $memory->mark(unsettled => $id, $saved);
    await $memory->save;
    return await return_to_gtids($replica, await _start_again($replica, ''));
}

# For a replica that has connected at $position, and is marked as unsettled. It waits until commits flow, since a
# primary can take a second to read a new acker's answers.
async sub return_to_gtids ($replica, $position) {
    my $advances   = 0;
    my $is_flowing = async sub {
        my $received = (await $replica->channel)->{received};
        $advances++ if !reaches($position, $received);
        $position = $received;
        return $advances >= ADVANCES;
    };
    await poll(RELEASE_SECONDS, $is_flowing);
    await _start_again($replica, $replica->saved->{by_gtid});
    return $replica->cluster->memory->mark(unsettled => $replica->id, undef);
}

# The relay log is applied first, since it may have the only other copy of acknowledged writes.
async sub _start_again ($replica, $by_gtid) {
    my ($saved, $deadline) = ($replica->saved, now + DRAIN_SECONDS);
    my $check = sub { fail(deferred => 'it is still applying its relay log') if now > $deadline };
    await $replica->server->stop_receiver($saved);
    my $position = (await $replica->drain(undef, check => $check, patience => DRAIN_SECONDS))->{executed};
    await $replica->point_at(
        { drained => 1 }, $saved->%{qw(host port user options)},
        by_gtid  => $by_gtid,
        position => $position
    );
    await $replica->start($saved->{source});
    return $position;
}

1;
