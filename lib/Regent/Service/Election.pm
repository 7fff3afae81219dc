package Regent::Service::Election;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Which of several managers tries for a cluster. This only shares the work out: the servers' locks decide who acts.
#
# Each manager that can reach the cluster is a candidate, under a lease. They all rank the candidates alike, by a
# hash of manager and cluster, so the clusters spread evenly. The first takes the leader key when it is free, and
# a leader hands a quiet cluster over to a better candidate. Without etcd, everyone keeps the part that they have.

use Digest::SHA 'sha1_hex';
use List::UtilsBy 'max_by';
use Sys::Hostname 'hostname';
use Regent::Decide::Topology 'is_up';
use Regent::State::EtcdStore;
use Regent::Util::Async qw(background delay failure_of now value_within);
use Regent::Util::Error 'error_text';
use Regent::Util::Etcd;

use Class::Tiny qw(urls config log files leader on_change), {
    etcd  => sub ($self) { Regent::Util::Etcd->new(urls => $self->urls, config => $self->config) },
    store => sub ($self) {
        Regent::State::EtcdStore->new(
            etcd  => $self->etcd,
            files => $self->files,
            log   => $self->log,
            name  => $self->name
        );
    },
    name => sub ($self) { hostname . ':' . $self->config->state_directory =~ s{/[^/]*\z}{}r },
};

use constant { LEASE_SECONDS => 4, HANDOVER_SECONDS => 30 };

sub BUILD ($self, $) { return $self->{campaign} = background($self->_campaign) }

sub is_leader ($self) { return !!$self->store->identity }

# A manager that reaches under half of the servers leaves the cluster to one that does better.
sub tell_fitness ($self, $snapshot, %state) {
    my @rows = $snapshot->{servers}->@*;
    $self->{is_fit}   = 2 * (grep { is_up($_) } @rows) >= @rows;
    $self->{is_quiet} = $state{idle} && !grep { !is_up($_) } @rows;
    $self->{told_at}  = now;
    return;
}

async sub leave ($self) {
    $self->{leaving} = 1;
    return $self->{lease} && await value_within(2, $self->etcd->call('lease/revoke', ID => $self->{lease}));
}

async sub _campaign ($self) {
    until ($self->{leaving}) {
        my $error = await failure_of($self->_round);
        my $text =
            $error && error_text($error) =~ s/: .*//sr . ($self->is_leader ? '; staying in charge' : '; standing by');
        $self->log->warning($error ? "$text (${\ error_text($error)})" : 'etcd answers again')
            if $self->log->is_news(etcd => $text);
        await delay($self->leader || $error ? LEASE_SECONDS / 4 : 0.2);
    }
    return;
}

async sub _round ($self) {
    my ($etcd, $store, $name) = ($self->etcd, $self->store, $self->name);
    await $self->_keep_lease;
    my $identity   = "$name $self->{lease}";
    my $candidates = await $etcd->list('candidates/');
    await $etcd->transact([],
        $self->{is_fit} ? $etcd->put("candidates/$name", '', $self->{lease}) : $etcd->remove("candidates/$name"))
        if !$self->{is_fit} != !$candidates->{$name} || delete $self->{has_new_lease};
    $candidates->{$name} = 1    if $self->{is_fit};
    delete $candidates->{$name} if !$self->{is_fit};
    my $best   = (max_by { hex substr sha1_hex($_ . $self->config->name), 0, 8 } keys %$candidates) // $name;
    my $holder = ((await $etcd->list('leader'))->{''} // {})->{value};

    # A leader whose lease ran out, with etcd away, takes the key again; nobody else does before it has had the chance.
    $self->{free_since} = $holder ? undef : $self->{free_since} // now;
    my $may_take =
           $self->is_leader
        || $best eq $name && $self->{told_at}
        || !$holder && $self->{is_fit} && now > $self->{free_since} + LEASE_SECONDS;
    $holder = $identity
        if !$holder
        && $may_take
        && await $etcd->transact([$etcd->unchanged(leader => 0)], $etcd->put(leader => $identity, $self->{lease}));
    $self->leader($holder && $holder =~ s/ \S+\z//r);
    return await $self->_lead($identity, $best) if ($holder // '') eq $identity;

    # What was done without etcd must be there before the servers' locks are let go.
    await $store->reconcile if $store->is_behind;
    $self->_set_identity(undef);
    return $holder && await $store->follow;
}

async sub _lead ($self, $identity, $best) {
    my $store = $self->store;
    await $store->reconcile if !$self->is_leader || $store->is_behind;
    $self->_set_identity($identity);

    $self->{outranked_since} = $best eq $self->name ? undef : $self->{outranked_since} // now;
    my $outranked_for = now - ($self->{outranked_since} // now);
    my $should_yield =
        $self->{is_quiet} ? $outranked_for > HANDOVER_SECONDS : !$self->{is_fit} && $outranked_for > LEASE_SECONDS;
    return if !$should_yield || await $store->get('journal');
    $self->log->info("handing the cluster over to $best");
    $self->_set_identity(undef);
    return await $self->etcd->transact([$self->etcd->holds(leader => $identity)], $self->etcd->remove('leader'));
}

sub _set_identity ($self, $identity) {
    my $was_leader = $self->is_leader;
    $self->store->identity($identity);
    my $news = $identity ? 'elected to manage this cluster' : $self->leader
        && $self->leader ne $self->name ? 'standing by for ' . $self->leader : undef;
    $self->log->info($news) if $news && $self->log->is_news(election => $news);
    return                  if !$was_leader == !$identity;

    return $self->on_change && $self->on_change->();
}

async sub _keep_lease ($self) {
    return
        if $self->{lease}
        && (((await $self->etcd->call('lease/keepalive', ID => $self->{lease}))->{result} // {})->{TTL} // 0) > 0;
    $self->{lease}         = (await $self->etcd->call('lease/grant', TTL => LEASE_SECONDS))->{ID};
    $self->{has_new_lease} = 1;
    return;
}

1;
