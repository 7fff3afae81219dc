package Regent::Compat::CheckSsh;

use v5.26;
use warnings;
use experimental 'signatures';

# masterha_check_ssh. Only the manager needs SSH to the hosts.

use parent 'Regent::Compat::Command';

use Regent::Cluster;

sub flags ($self) { return $self->config_flags }

sub run ($self, @) {
    my ($cluster, $log) = (Regent::Cluster->new(config => $self->config), $self->new_log(undef));
    $cluster->start_nodes->get;
    my @failed = grep { !$_->is_ready } $cluster->all_nodes;
    $log->error($_->config->{id} . ': ' . $_->failure) for @failed;
    $cluster->shut_down;
    @failed
        ? say {*STDERR} 'SSH Configuration Check Failed!'
        : $log->info('All SSH connection tests passed successfully.');
    return @failed ? 1 : 0;
}

1;
