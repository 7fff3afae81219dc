package Regent::Route;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;
use List::Util 'any';

# How clients and people learn what has happened. A route has any of these methods, each of which returns a Future:
#
#   withdraw($change)   clients are to stop using $change->{from}
#   remove_address($change)   in a switch, once writes are blocked and the clients ended
#   publish($change)    clients are to use $change->{to}
#   announce($change)   $change->{to} is the live primary, as a monitor starts
#   alert($message), report($record, $subject, $body)
#
# $change: kind (failover or switch), from and to (server configs), number, host_answers, abort (a Future).
# $message: cluster, event, key, state (firing or resolved), severity, since, cause, next (a command), message.

use Module::Load 'load';
use Scalar::Util 'weaken';
use Regent::Util::Async 'settle_all';
use Regent::Util::Error 'error_text';

# By the parameter that turns them on.
my %OPTIONAL = (
    vip            => 'Regent::Route::Vip',
    publish_etcd   => 'Regent::Route::Etcd',
    publish_consul => 'Regent::Route::Consul',
    webhook_url    => 'Regent::Route::Webhook',
);

my %PROXY = (publish_haproxy => 'Regent::Route::HAProxy', publish_proxysql => 'Regent::Route::ProxySQL');

sub for_cluster ($class, $cluster) {
    my @classes = ('Regent::Route::Hooks', map { $cluster->config->get($_) ? $OPTIONAL{$_} : () } sort keys %OPTIONAL);
    load $_ for @classes;
    my @proxies = map { _proxies($cluster, $PROXY{$_}, $cluster->config->get($_)) } sort keys %PROXY;
    my @routes  = (map({ $_->new(cluster => $cluster) } @classes), @proxies);
    weaken $_->{cluster} for @routes;
    return bless { routes => \@routes, proxies => \@proxies, log => $cluster->log }, $class;
}

sub _proxies ($cluster, $class, $addresses) {
    load $class if $addresses;
    return map { $class->new(cluster => $cluster, address => $_) } split /,/, $addresses // '';
}

# See Regent::Route::Proxy.
sub proxies ($self) { return $self->{proxies}->@* }

sub can_withdraw ($self, $server) {
    return any { $server->{$_} } qw(vip master_ip_failover_script master_ip_online_change_script);
}

sub withdraw       ($self, $change) { return $self->_all_must(withdraw       => $change) }
sub publish        ($self, $change) { return $self->_all_must(publish        => $change) }
sub announce       ($self, $change) { return $self->_all_must(announce       => $change) }
sub remove_address ($self, $change) { return $self->_all_must(remove_address => $change) }
sub power_off      ($self, $change) { return $self->{routes}[0]->power_off($change) }
sub may_fail_over  ($self, $server) { return $self->{routes}[0]->secondary_check($server) }

sub alert      ($self, $message) { return $self->_all_may(alert => $message) }
sub test_alert ($self, $message) { return $self->_all_must(alert => $message) }
sub report     ($self, @message) { return $self->_all_may(report => @message) }

async sub _all_must ($self, $method, @arguments) {
    my @errors = grep { defined } await $self->_call($method, @arguments);
    die $errors[0] if @errors;
    return;
}

async sub _all_may ($self, $method, @arguments) {
    my @errors = grep { defined } await $self->_call($method, @arguments);
    $self->{log}->warning(error_text($_)) for @errors;
    return;
}

sub _call ($self, $method, @arguments) {
    return settle_all(map { $_->$method(@arguments) } grep { $_->can($method) } $self->{routes}->@*);
}

1;
