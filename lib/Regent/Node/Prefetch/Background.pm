package Regent::Node::Prefetch::Background;

use v5.26;
use warnings;
use experimental 'signatures';

# The helper's verbs for reading ahead of a winner's applier, in a process that ends with the helper at the latest.

use File::Spec;
use POSIX '_exit';
use Regent::Node::LocalServer;
use Regent::Node::Prefetch;
use Regent::Util::Error 'fail';

sub new ($class) { return bless {}, $class }

# %args: channel, client (the lines of a [client] group), and the directories in which that program may be.
sub prefetch_start ($self, %args) {
    return {} if $self->{pid};
    my $helper = $$;
    $self->{pid} = fork // fail(refused => "fork: $!");
    return {} if $self->{pid};
    my $has_run = eval { _run($helper, %args); 1 };
    return _exit($has_run ? 0 : 1);
}

# Its clients end with their input.
sub prefetch_stop ($self) {
    my $pid = delete $self->{pid} // return {};
    kill KILL => $pid;
    waitpid $pid, 0;
    return {};
}

sub _run ($helper, %args) {
    local $0 = 'regent-prefetch';
    open STDIN,  '<', File::Spec->devnull or return;
    open STDOUT, '>', File::Spec->devnull or return;
    return Regent::Node::Prefetch->run(
        server  => Regent::Node::LocalServer->for_client($args{client}, $args{directories}->@*),
        channel => $args{channel},
        is_wary => 1,
        is_over => sub () { getppid != $helper },
        say     => sub ($) { },
    );
}

1;
