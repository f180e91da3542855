// SPDX-License-Identifier: GPL-2.0
/*
 * pidfd_getfd() for a file that a process has mapped and then closed. Such a file is released
 * when the process dies, and user space has no way to put that off.
 */
#include <linux/file.h>
#include <linux/mm.h>
#include <linux/sched/mm.h>
#include <linux/sched/task.h>
#include <linux/uaccess.h>

#include "internal.h"

/* Moves *address past the mapping that it finds. */
static struct file *next_device(struct mm_struct *mm, u64 *address)
{
	struct file *file = ERR_PTR(-ENOENT);
	struct vm_area_struct *vma;

	if (mmap_read_lock_killable(mm))
		return ERR_PTR(-EINTR);
	while (IS_ERR(file) && (vma = find_vma(mm, *address))) {
		*address = vma->vm_end;
		if (vma->vm_file && S_ISCHR(file_inode(vma->vm_file)->i_mode))
			file = get_file(vma->vm_file);
	}
	mmap_read_unlock(mm);
	return file;
}

int barswap_dup_mapping(struct barswap_mapping *request, void __user *reply)
{
	struct pid *pid = find_get_pid(request->pid);
	struct task_struct *task = get_pid_task(pid, PIDTYPE_PID);
	struct mm_struct *mm = task ? get_task_mm(task) : NULL;
	struct file *file;
	int fd;

	put_pid(pid);
	if (task)
		put_task_struct(task);
	if (!mm)
		return -ESRCH;
	file = next_device(mm, &request->address);
	mmput(mm);
	if (IS_ERR(file))
		return PTR_ERR(file);
	fd = copy_to_user(reply, request, sizeof(*request)) ? -EFAULT : get_unused_fd_flags(O_CLOEXEC);
	if (fd < 0)
		fput(file);
	else
		fd_install(fd, file);
	return fd;
}
