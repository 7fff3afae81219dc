package Regent::Service::Proxies;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Keeps each proxy as the last round found the cluster. Each has its own turn, so one that hangs delays no other.

use Exporter 'import';
use Regent::Act::Gate;
use Regent::Decide::Status 'roles_in';
use Regent::Decide::Topology qw(find_primary is_up);
use Regent::Util::Async      qw(background failure_of value_within);
use Regent::Util::Error 'error_text';

our @EXPORT_OK = qw(look_at_proxies proxy_states with_proxies);

use Class::Tiny qw(cluster manager), { turns => sub { {} } };

use constant LOOK_SECONDS => 1;

sub keep ($self, $snapshot, $primary, %options) {
    my $may_steer = $options{may_act} && is_up($primary) && !$primary->{read_only};
    for my $proxy (grep { !$_->is_busy } $self->cluster->routes->proxies) {
        my $turn = $self->turns->{ $proxy->name };
        next if $turn && !$turn->is_ready;
        $self->turns->{ $proxy->name } = background($self->_keep($proxy, $snapshot, $primary->{id}, $may_steer));
    }
    return;
}

async sub _keep ($self, $proxy, $snapshot, $id, $may_steer) {
    my ($cluster, $manager) = ($self->cluster, $self->manager);
    my $generation = $manager->generation;
    my $wanted     = sub {
        $generation == $manager->generation
            && !$manager->is_moving_primary ? _arrangement($cluster, $snapshot, $id) : undef;
    };
    my $differs = await $proxy->differs_from($wanted->() // return);
    my $objection =
           $differs
        && $may_steer
        && await failure_of(Regent::Act::Gate->new(cluster => $cluster)->steer($proxy, $id, $wanted));
    return if !$wanted->();
    my $problem = $proxy->problem;
    return $cluster->alert(
        'proxy ' . $proxy->address => $problem
            && $problem->{text} . ($objection ? ', and is left so: ' . error_text($objection) : ''),
        $problem && $problem->{state} eq 'down' ? 'warning' : 'error'
    );
}

# A hold that a dead manager left ends even if nothing else can be done. During a pause it may be a person's.
sub lift_holds ($self) {
    return if $self->cluster->memory->is_paused;
    $_->arrange({ held => 0 }) for $self->cluster->routes->proxies;
    return;
}

# A drain may have begun since the snapshot.
sub _arrangement ($cluster, $snapshot, $id) {
    my %readers;
    for my $role (grep { defined $_->{is_replica} && $_->{id} ne $id } roles_in($snapshot)) {
        my $is_fresh = ($role->{lag} // 0) <= $snapshot->{settings}{max_lag};
        $readers{ $role->{id} } = $role->{is_replica} && $is_fresh && !$cluster->memory->drain_of($role->{id}) ? 1 : 0;
    }
    return { writer => $id, held => 0, readers => \%readers };
}

# For `status` and `check`, which change nothing. Resolves as `proxy_states` gives.
async sub look_at_proxies ($cluster, $snapshot) {
    my ($primary) = find_primary($snapshot);
    my @proxies   = $cluster->routes->proxies;
    my @answers   = await Future->needs_all(
        map { value_within(LOOK_SECONDS, $_->differs_from({ writer => $primary && $primary->{id} })) } @proxies);
    return map { _state_of($proxies[$_], !defined $answers[$_]) } 0 .. $#proxies;
}

# Gives { kind, address, state, text } for each, as last seen.
sub proxy_states ($cluster) {
    return map { _state_of($_, 0) } $cluster->routes->proxies;
}

sub _state_of ($proxy, $is_silent) {
    my $problem = $is_silent ? { state => 'failing', text => $proxy->name . ' does not answer' } : $proxy->problem;
    return { kind => $proxy->kind, address => $proxy->address, ($problem // { state => 'ok', text => undef })->%* };
}

# Adds them to a status. One that is down sends nobody astray.
sub with_proxies ($status, @states) {
    my @troubles = map { { code => "proxy_$_->{state}", text => $_->{text} } } grep { $_->{text} } @states;
    return {
        %$status,
        proxies  => \@states,
        blockers => [$status->{blockers}->@*,         grep { $_->{code} ne 'proxy_down' } @troubles],
        warnings => [($status->{warnings} // [])->@*, grep { $_->{code} eq 'proxy_down' } @troubles],
    };
}

1;
