package Regent::Act::Gate;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The one way to each dangerous act: opening a server; killing one or powering it off; moving the address; starting
# a receiver, which can lift a fence; discarding a relay log or a position; and taking transactions back.
#
# Each checks the promotion number and asks Regent::Decide::Gate. A statement can only go over the connection that
# holds that server's lock; before a hook or a call to a helper, the locks are confirmed.

use List::Util qw(any first);
use Regent::Decide::Gate 'objection';
use Regent::Util::Async qw(background now settle_all value_within);
use Regent::Util::Error 'fail';

# `record` is that of the operation that acts, if there is one. `skip` is a server not worth waiting for.
use Class::Tiny qw(cluster skip), { record => sub { {} } };

use constant { FRESH_SECONDS => 0.5, CLAIM_SECONDS => 0.25 };

sub _dangerous ($self, $id) { return $self->cluster->server($id)->dangerous }

sub _is_promoting ($self) { return ($self->record->{kind} // '') =~ /\A(?:failover|switch)\z/ ? 1 : 0 }

# The servers as they are now. After a long step, or after this process was suspended, they are read again, and so
# are the helpers' promotion numbers.
async sub look ($self, $age = FRESH_SECONDS) {
    my $cluster = $self->cluster;
    my $latest  = $cluster->latest_snapshot;
    return $latest if $latest && now - $latest->{taken_at} <= $age;
    my $claims   = $self->claim($self->record->{number} // 0);
    my $snapshot = await $cluster->snapshot(quick => 1, skip => $self->skip);
    await $claims;
    return $snapshot;
}

# Makes the helpers reject whoever has a lower number, and learns theirs. One that is busy, or silent, is not waited for.
sub claim ($self, $number) {
    my @replies;
    for my $node (grep { $_->is_ready } values $self->cluster->nodes->%*) {
        my $is_free = !$node->is_working;
        my $claim   = background(
            $node->call(claim => number => $number)->on_done(sub ($reply) {
                $node->highest_number($reply->{number});
            })
        );
        push @replies, $claim if $is_free;
    }
    return value_within(CLAIM_SECONDS, settle_all(@replies));
}

# That this manager still holds the locks on which its operation rests, and that nobody has acted since.
async sub confirm ($self) {
    await $self->confirm_locks;
    return $self->_check_number;
}

sub confirm_locks ($self) {
    my ($record, $cluster) = ($self->record, $self->cluster);
    my ($needed, @ids) =
          $record->{kind} eq 'switch' ? (2, @$record{qw(primary winner)})
        : $record->{votes}            ? ($record->{votes}, $record->{voters}->@*)
        :                               (1, $record->{replicas}->@*);
    return $cluster->lock->confirm($needed, map { $cluster->server($_) } @ids);
}

sub _check_number ($self) {
    my ($own, $highest) = ($self->record->{number} // return, $self->cluster->number);
    return $own >= $highest || fail(lock => "promotion $own was overtaken by promotion $highest");
}

sub _ask ($self, $act, $id, %facts) {
    $self->_check_number;
    my $record = $self->record;
    my %actor  = (
        ordered     => $record->{manual},
        promoting   => $self->_is_promoting,
        is_ordinary => $record->{writable_replicas},
        paused      => $self->cluster->memory->is_paused
    );
    my $why = objection($act, { %actor, %facts, id => $id }) // return;
    return fail($act eq 'discard' ? 'discard' : 'gate', $why);
}

# The other party of a failover or switch, which that operation has closed itself.
sub _replaced_by ($self, $id) {
    return $self->_is_promoting ? first { $_ ne $id } $self->record->@{qw(primary winner)} : undef;
}

async sub clear_to_open ($self, $id) {
    return $self->_ask(open => $id, snapshot => await($self->look), replaced => $self->_replaced_by($id));
}

async sub open_server ($self, $id) {
    await $self->clear_to_open($id);
    return await $self->_dangerous($id)->allow_writes;
}

async sub kill_server ($self, $id) {
    my ($cluster, $record) = ($self->cluster, $self->record);
    my %process = $cluster->memory->process_of($id);
    await $self->confirm;
    $self->_ask(kill => $id, replaced => $record->{primary}, process => $process{process});
    my $address = $cluster->server($id)->address;
    return await $cluster->node($id)
        ->call(terminate => %process, address => $address, number => $record->{number}, seconds => 5);
}

async sub power_off ($self, $change) {
    await $self->confirm;
    $self->_ask(kill => $change->{from}{id}, replaced => $self->record->{primary}, by_script => 1);
    return await $self->cluster->routes->power_off($change);
}

async sub withdraw ($self, $change) {
    return if !$self->cluster->routes->can_withdraw($change->{from});
    await $self->confirm;
    return await $self->cluster->routes->withdraw($change);
}

# The helper checks the promotion number.
async sub remove_address ($self, $change) {
    $self->_check_number;
    return await $self->cluster->routes->remove_address($change);
}

async sub publish ($self, $change) {
    await $self->_clear_to_publish($change->{to}{id});
    return await $self->cluster->routes->publish($change);
}

# Unless the change `is_certain`, this only runs the hooks' status command.
async sub announce ($self, $change) {
    await $self->_clear_to_publish($change->{to}{id}) if $change->{is_certain};
    return await $self->cluster->routes->announce($change);
}

# For a proxy that is not as it should be. $arrangement gives how that is now, or nothing if an operation has begun.
async sub steer ($self, $proxy, $id, $arrangement) {
    await $self->_clear_to_publish($id);
    return await $proxy->arrange({ ($arrangement->() // return)->%*, writer => $id });
}

async sub hold ($self, @proxies) {
    await $self->confirm;
    return map { $_->arrange({ writer => $self->record->{primary}, held => 1 }) } @proxies;
}

async sub _clear_to_publish ($self, $id) {
    my $snapshot = await $self->look;
    await $self->cluster->lock->confirm(1, $self->cluster->server($id));
    return $self->_ask(publish => $id, snapshot => $snapshot, replaced => $self->_replaced_by($id));
}

# $source is a server's id, or 'feed'.
async sub clear_to_receive ($self, $id, $source) {
    my $needs_look = !$self->_is_promoting && !$self->record->{manual} && $source ne 'feed';
    return $self->_ask(start_receiver => $id, source => $source, snapshot => $needs_look && await $self->look);
}

# Fewer ackers lift a fence as one more does. @stopped are servers whose hosts have just refused a connection.
async sub clear_to_lower ($self, $id, $snapshot, @stopped) {
    return $self->_ask(lower => $id, snapshot => $snapshot, stopped => \@stopped);
}

async sub start_replication ($self, $id, $channel, $source) {
    await $self->clear_to_receive($id, $source);
    return await $self->_dangerous($id)->start_replication($channel);
}

# With grounds in `afresh`, MariaDB may discard the relay log.
async sub start_receiver ($self, $id, $channel, $source, %options) {
    await $self->clear_to_receive($id, $source);
    $self->_ask(discard => $id, $options{afresh}->%*) if $options{afresh};
    return await $self->_dangerous($id)->start_receiver($channel, afresh => !!$options{afresh});
}

# $grounds say why the relay log may go; see Regent::Decide::Gate.
async sub start_applier_afresh ($self, $id, $channel, $grounds) {
    $self->_ask(discard => $id, %$grounds);
    return await $self->_dangerous($id)->start_applier_afresh($channel);
}

async sub point_at ($self, $id, $channel, $grounds, %source) {
    $self->_ask(discard => $id, %$grounds);
    return await $self->_dangerous($id)->point_at($channel, %source);
}

# With the applier running, MySQL keeps the relay log.
async sub point_receiver_at ($self, $id, $channel, @settings) {
    $self->_ask(discard => $id, drained => $channel->{applier} eq 'running');
    return await $self->_dangerous($id)->point_receiver_at($channel, @settings);
}

async sub forget_source ($self, $id, $channel, $grounds) {
    $self->_ask(discard => $id, %$grounds);
    await $self->cluster->server($id)->stop_replication($channel)
        if any { $_ ne 'stopped' } @$channel{qw(receiver applier)};
    return await $self->_dangerous($id)->forget_source($channel);
}

# The position that it replaces lies within the server's own GTIDs.
async sub adopt_own_gtids ($self, $id) {
    $self->_check_number;
    return await $self->_dangerous($id)->adopt_own_gtids;
}

async sub reset_binlog ($self, $id, $grounds) {
    $self->_ask(discard => $id, %$grounds);
    return await $self->_dangerous($id)->reset_binlog;
}

async sub reset_gtids ($self, $id, $gtids, $grounds) {
    $self->_ask(discard => $id, %$grounds);
    return await $self->_dangerous($id)->reset_gtids($gtids);
}

async sub commit_rewind ($self, $id, $grounds) {
    $self->_ask(rewind => $id, %$grounds, snapshot => await $self->look);
    return await $self->_dangerous($id)->commit_rewind;
}

1;
