package Regent::Test::ProxySQL::Runtime;

use v5.26;
use warnings;
use experimental 'signatures';

# The configuration that is in force.

use List::Util qw(first sum0);
use Regent::Test::ProxySQL::Server;

use Class::Tiny {
    pairs     => sub { [] },
    variables => sub {
        return {
            'mysql-connect_timeout_server'              => 1000,
            'mysql-connect_timeout_server_max'          => 10_000,
            'mysql-monitor_enabled'                     => 'true',
            'mysql-monitor_username'                    => 'monitor',
            'mysql-monitor_password'                    => 'monitor',
            'mysql-monitor_read_only_interval'          => 1000,
            'mysql-monitor_read_only_timeout'           => 800,
            'mysql-monitor_read_only_max_timeout_count' => 3,
            'mysql-monitor_writer_is_also_reader'       => 'true',
            'mysql-query_retries_on_failure'            => 1,
            'mysql-shun_on_failures'                    => 5,
            'mysql-shun_recovery_time_sec'              => 10,
        };
    },
};

sub variable ($self, $name) { return $self->variables->{"mysql-$name"} }
sub seconds  ($self, $name) { return $self->variable($name) / 1000 }
sub is_on    ($self, $name) { return $self->variable($name) eq 'true' }

sub variable_rows ($self) {
    return map { { variable_name => $_, variable_value => $self->variables->{$_} } } sort keys $self->variables->%*;
}

sub load_variables ($self, $rows) {
    my $variables = $self->variables;
    for my $row (grep { exists $variables->{ $_->{variable_name} } } @$rows) {
        my ($name, $value) = @$row{qw(variable_name variable_value)};
        my $is_boolean = $variables->{$name} =~ /\A(?:true|false)\z/;
        $variables->{$name} = !$is_boolean ? $value : $value =~ /\A(?:true|1)\z/i ? 'true' : 'false';
    }
    return;
}

sub servers ($self) { return $self->{servers}->@{ sort keys $self->{servers}->%* } }

sub hostgroup ($self, $id) {
    return grep { $_->row->{hostgroup_id} == $id } $self->servers;
}

# A row that has gone becomes OFFLINE_HARD.
sub load_servers ($self, $rows, $pairs) {
    my %is_wanted = map { _key($_) => 1 } @$rows;
    $self->purge;
    $_->set_status('OFFLINE_HARD') for grep { !$is_wanted{ _key($_->row) } } $self->servers;
    $self->put($_) for @$rows;
    return $self->pairs($pairs);
}

sub find ($self, $row) { return $self->{servers}{ _key($row) } }

sub put ($self, $row) {
    my $server = $self->{servers}{ _key($row) } //= Regent::Test::ProxySQL::Server->new(runtime => $self);
    $server->row({%$row});
    return $server->set_status(uc $row->{status});
}

# An OFFLINE_HARD row lasts only while a client holds a connection to it.
sub purge ($self) {
    delete $self->{servers}{ _key($_->row) } for grep { $_->status eq 'OFFLINE_HARD' && !$_->used } $self->servers;
    return;
}

# A hostgroup with nothing else tries its shunned servers again after a second.
sub pick ($self, $id) {
    my @servers = grep  { $_->row->{weight} } $self->hostgroup($id);
    my $is_bare = !grep { $_->status eq 'ONLINE' } @servers;
    $_->unshun_after($is_bare ? 1 : $self->variable('shun_recovery_time_sec')) for @servers;
    my @online = grep          { $_->status eq 'ONLINE' } @servers;
    my $lot    = rand sum0 map { $_->row->{weight} } @online;
    return first { ($lot -= $_->row->{weight}) < 0 } @online;
}

sub _key ($row) { return "@$row{qw(hostgroup_id hostname port)}" }

1;
