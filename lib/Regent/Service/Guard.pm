package Regent::Service::Guard;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The manager's side of the guard (Regent::Node::Guard): arms it, renews its lease, disarms it.

use List::Util 'max';
use Regent::Decide::Topology qw(known source_of voters);
use Regent::Observe::Snapshot 'FEED_USER';
use Regent::Route::Vip;
use Regent::Util::Async qw(background failure_of value_within);
use Regent::Util::Error 'error_text';

use Class::Tiny 'cluster';

sub keep ($self, $snapshot, $primary) {
    return if $self->{work} && !$self->{work}->is_ready;

    # A replica of a replica can never say that it follows the primary.
    my @voters = grep { source_of(known($_)) eq $primary->{id} } voters($snapshot, $primary->{id});
    return $self->{work} = background($self->disarm) if !$snapshot->{settings}{self_fence} || @voters < 2;
    return if $primary->{read_only} || !$primary->{locked} || !$primary->{helper};
    return $self->{work} = background($self->_keep($primary, @voters));
}

async sub disarm ($self) {
    my $memory = $self->cluster->memory;
    await value_within(2, $self->{work}->without_cancel) if $self->{work};
    return                                               if !$memory->data->{guard};
    delete $self->{armed};
    $memory->set(guard => undef);
    await failure_of($memory->save);
    return await value_within(2, $self->cluster->node($memory->data->{primary})->call('guard_stop'));
}

async sub _keep ($self, $primary, @voters) {
    my $cluster   = $self->cluster;
    my $node      = $cluster->node($primary->{id});
    my $signature = join ' ', @$primary{qw(id started_at)}, map { $_->{id} } @voters;

    # A renewal counts from the time in the previous reply, so the first call only fetches a recent one.
    if (($self->{armed} // '') eq $signature && $cluster->memory->data->{guard}) {
        my $renew = sub { $node->call(guard_renew => clock => $_[0]{clock}) };
        $self->{reply} = await $renew->($self->{reply})->then($renew)->else_done(undef);
        return                                if $self->{reply};
        $cluster->memory->set(guard => undef) if $node->is_ready;    # the helper says that it is gone
        return delete $self->{armed};
    }

    my $port  = await $cluster->server($primary->{id})->client_port;
    my $lease = max 2, $cluster->config->get('failure_timeout'), 3 * $cluster->config->get('ping_interval');
    $self->{reply} = eval {
        await $node->call(
            guard_start => $self->_orders($primary, @voters),
            $primary->%{qw(pid_file datadir)},
            client_port => $port,
            lease       => $lease
        );
    };
    my $error = $@;
    $cluster->alert(guard => $error ? "the guard could not be armed on $primary->{id}: " . error_text($error) : undef);
    return if $error;
    $self->{armed} = $signature;
    $cluster->memory->set(guard => $lease, guard_voters => [map { $_->{id} } @voters]);
    return $cluster->log->info("the guard is armed on $primary->{id}, with a lease of $lease s");
}

sub _orders ($self, $primary, @voters) {
    my $server = $self->cluster->server($primary->{id});
    my $config = $server->config;
    my $orders = sub ($member) {
        return { ($member->was_reached ? $member : $server)->guard_statements->%*, client => $member->client_options };
    };
    return (
        primary     => $orders->($server),
        voters      => [map { $orders->($self->cluster->server($_->{id})) } @voters],
        server_id   => $primary->{server_id},
        feed_user   => FEED_USER,
        directories => [$config->{client_bindir}, "$primary->{basedir}/bin"],
        vip         => $config->{vip} && { Regent::Route::Vip::address_of($config) },
    );
}

1;
