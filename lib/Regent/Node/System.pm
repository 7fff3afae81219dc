package Regent::Node::System;

use v5.26;
use warnings;
use experimental 'signatures';

# Files and programs on a database host.

use Exporter 'import';
use IPC::Open3 'open3';
use Regent::Util::Error 'fail';

our @EXPORT_OK = qw(slurp replace_file output_of private_directory);

sub slurp ($path) {
    open my $handle, '<:raw', $path or return;
    my $contents = do { local $/ = undef; <$handle> };
    close $handle;
    return $contents;
}

sub replace_file ($path, $contents) {
    open my $handle, '>:raw', "$path.$$" or fail(unreadable => "cannot write $path: $!");
    print {$handle} $contents;
    close $handle and rename "$path.$$", $path or fail(unreadable => "cannot write $path: $!");
    return;
}

sub output_of (@command) {
    local $ENV{PATH} = "$ENV{PATH}:/usr/sbin:/sbin";
    my ($input, $output);
    my $pid = eval { open3($input, $output, undef, @command) } // fail(refused => "cannot run $command[0]: $!");
    close $input;
    my $text = do { local $/ = undef; <$output> }
        // '';
    waitpid $pid, 0;
    fail(refused => "'@command' failed: " . $text =~ s/\s+\z//r) if $?;
    return $text;
}

# remote_workdir is usually open to everyone, so the helper keeps to a directory that only its own user can write.
sub private_directory ($parent) {
    my $path = "$parent/regent-$>";
    mkdir $parent;
    mkdir $path, oct 700;
    my ($mode, $owner) = (lstat $path)[2, 4];
    fail(unreadable => "$path is not a private directory of this user; remove it, or set remote_workdir")
        if !-d _ || $owner != $> || $mode & oct 22;
    return $path;
}

1;
